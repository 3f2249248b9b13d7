# On a version tag: pushes an image for amd64 and arm64, and attaches the binaries, the chart and
# the one-file manifest to a release. Set the variables REGISTRY and IMAGE, and the secrets
# REGISTRY_USER and REGISTRY_PASSWORD, in the repository.
name: release
on:
  push:
    tags: ["v*"]
env:
  IMAGE: ${{ vars.IMAGE }}
jobs:
  build:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ secrets.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - run: |
          image="$IMAGE:$GITHUB_REF_NAME-$ARCH"
          docker build --tag "$image" .
          docker run --rm "$image" --version
          docker push "$image"
          docker cp "$(docker create "$image"):/usr/local/bin/wgnode" wgnode
          tar -czf "wgnode-linux-$ARCH.tar.gz" wgnode LICENSE
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.arch }}", path: "wgnode-linux-*.tar.gz"}
  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions: {contents: write}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - uses: azure/setup-helm@v4
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ secrets.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          tag=$GITHUB_REF_NAME
          docker buildx imagetools create --tag "$IMAGE:$tag" "$IMAGE:$tag-amd64" "$IMAGE:$tag-arm64"
          sed -i "s|repository: wgnode|repository: $IMAGE|; s|tag: dev|tag: $tag|" deploy/chart/values.yaml
          helm package deploy/chart --version "${tag#v}" --app-version "${tag#v}" --destination dist
          sed "s|wgnode:dev|$IMAGE:$tag|" deploy/wgnode.yaml > dist/wgnode.yaml
          gh release create "$tag" --generate-notes dist/*
