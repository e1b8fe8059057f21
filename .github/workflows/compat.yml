name: compat

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sources:
    name: Check the new releases' source
    runs-on: ubuntu-latest
    timeout-minutes: 20
    outputs:
      stacks: ${{ steps.stacks.outputs.names }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - id: stacks
        run: echo "names=$(scripts/stack --list)" >> "$GITHUB_OUTPUT"
      # Naming the shell turns pipefail on.
      - shell: bash
        run: |
          scripts/compat --new | tee compat.txt
      - if: ${{ !cancelled() }}
        run: sed 's/^/    /' compat.txt >> "$GITHUB_STEP_SUMMARY"

  main:
    name: Check the source of vllm-ascend's main
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/checkout@v4
        with:
          repository: vllm-project/vllm-ascend
          path: upstream
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Patches for speed drift often there, so only what stops a server fails this job.
      - run: scripts/compat upstream | sed 's/^/    /' >> "$GITHUB_STEP_SUMMARY"
      - run: scripts/compat upstream --json | jq --slurp --exit-status '.[0].starts'

  stacks:
    name: Test ${{ matrix.stack }}
    needs: sources
    # Drift in a new release says nothing about the supported ones.
    if: ${{ !cancelled() && needs.sources.outputs.stacks }}
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        stack: ${{ fromJSON(needs.sources.outputs.stacks) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/test --all tests/stacks/every_stack -k "$STACK"
        env:
          STACK: ${{ matrix.stack }}
