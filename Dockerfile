# The same steps as `cargo xtask image`. An amd64 machine builds for both architectures.
FROM --platform=$BUILDPLATFORM rust:1.95-bookworm AS build
ARG TARGETARCH
WORKDIR /source
COPY . .
RUN cargo xtask image --arch "$TARGETARCH" --unpack /image

FROM scratch
COPY --from=build /image /
ENTRYPOINT ["/usr/local/bin/wgnode"]
