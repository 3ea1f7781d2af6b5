name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        id: newest
        with:
          python-version: "3.x"
          check-latest: true
          update-environment: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11" # the oldest that ckptbuild supports
      - uses: actions/setup-node@v5
        with:
          node-version: "22"
      - run: .ci/run
        env:
          NEWEST_PYTHON: ${{ steps.newest.outputs.python-path }}
