name: weekly

on:
  schedule:
    - cron: "43 1 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  matrices:
    name: Run the exhaustive matrices
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Mooncake runs in a network namespace, which Ubuntu denies to unprivileged users.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: scripts/test --weekly

  clients:
    name: Run the real clients
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The clients run in a network namespace too.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: scripts/clients

  list:
    name: List the releases between the stacks
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      releases: ${{ steps.releases.outputs.names }}
    steps:
      - uses: actions/checkout@v4
      - id: releases
        run: echo "names=$(scripts/stack --list-between)" >> "$GITHUB_OUTPUT"

  between:
    name: Test ${{ matrix.release }}
    needs: list
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        release: ${{ fromJSON(needs.list.outputs.releases) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/test --all --release "$RELEASE" tests/stacks/every_stack
        env:
          RELEASE: ${{ matrix.release }}

  unknown:
    name: Test ${{ matrix.release }} as a build that the lock does not know
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        release: ["0.23.0", "0.26.0rc1", "0.30.0rc2"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/test --all --release "$RELEASE" --leave-out "$RELEASE" tests/stacks/every_stack
        env:
          RELEASE: ${{ matrix.release }}
