name: op-packages

on:
  release:
    types: [published]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    name: Build for ${{ matrix.image }} on ${{ matrix.card.soc }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # Each has its own CANN and triton-ascend. 0.23.0's package fits 0.26.0rc1 too.
        image: [v0.13.0rc3, v0.23.0]
        card:
          - { soc: A2, suffix: "" }
          - { soc: A3, suffix: -a3 }
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the image
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - name: Build in the official image, which needs no card
        env:
          IMAGE: quay.io/ascend/vllm-ascend:${{ matrix.image }}${{ matrix.card.suffix }}
          SOC: ${{ matrix.card.soc }}
        run: |
          docker run --rm --volume "$PWD:/src" --workdir /src --env SOC "$IMAGE" \
            bash -c 'source /usr/local/Ascend/ascend-toolkit/set_env.sh && scripts/build-ops --soc "$SOC"'
      - uses: actions/upload-artifact@v4
        with:
          name: ops-${{ matrix.image }}-${{ matrix.card.soc }}
          path: dist/*.whl
          if-no-files-found: error

  attach:
    name: Attach the packages to the release
    needs: build
    if: github.event_name == 'release'
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release upload "$TAG" ./*.whl --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
          TAG: ${{ github.event.release.tag_name }}
