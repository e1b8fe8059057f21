name: test

on:
  push:
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: Lint, and test on 0.13.0rc3
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - id: python
        uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/dsv4-patch/*
            !~/.cache/dsv4-patch/downloads
          # The tools' environment links to this exact Python.
          key: >-
            stack-${{ steps.python.outputs.python-version }}-${{
            hashFiles('requirements-dev.txt', 'scripts/devkit/stacks.py',
            'scripts/devkit/tools.py', 'scripts/devkit/toolchain.py') }}
      - run: scripts/lint
      - run: scripts/test
