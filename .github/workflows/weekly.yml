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
