# The same image as `cargo xtask image`, for any architecture that the base images have.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package wgnode \
 && install -D target/release/wgnode /image/usr/local/bin/wgnode \
 && install -D -m 644 LICENSE /image/usr/share/doc/wgnode/LICENSE \
 && ldd target/release/wgnode | grep -o '/[^ ]*' | xargs -I{} install -D {} /image{}

FROM scratch
COPY --from=build /image /
ENTRYPOINT ["/usr/local/bin/wgnode"]
