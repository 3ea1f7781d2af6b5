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
        with:
          # scripts/test-versions uses the first. The rest use the second, which .python-version names.
          python-version: |
            3.15
            3.14
      - uses: actions/setup-node@v5
        with:
          node-version: "26"
      - run: .ci/run
