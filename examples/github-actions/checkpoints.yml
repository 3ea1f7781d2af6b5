# Copy this file to .github/workflows/ in the repository that holds your ckptbuild.yaml. Then set the repository
# variable CKPTBUILD_GIT_URL to ckptbuild's git URL, with @ and a tag or commit after it.
name: Checkpoints

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true # for checkpoints in Git LFS; sources at URLs need no checkout
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"

      - name: Install ckptbuild
        env:
          URL: ${{ vars.CKPTBUILD_GIT_URL }}
        run: pip install "ckptbuild[remote] @ git+${URL:?set the repository variable CKPTBUILD_GIT_URL}"

      # A saved cache never changes. So each run starts from the newest, and saves its own under a new key.
      - uses: actions/cache/restore@v4
        id: cache
        with:
          path: ~/.cache/ckptbuild
          key: ckptbuild-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: ckptbuild-

      - name: Build
        run: ckptbuild build --keep-going --cache ~/.cache/ckptbuild --summary "$GITHUB_STEP_SUMMARY"

      # The rest also runs after a failed target, to keep what the others made.
      - name: Prune the cache
        if: ${{ !cancelled() }}
        run: ckptbuild cache prune --cache ~/.cache/ckptbuild --max-size 5GB

      - uses: actions/cache/save@v4
        if: ${{ !cancelled() }}
        with:
          path: ~/.cache/ckptbuild
          key: ${{ steps.cache.outputs.cache-primary-key }}

      - name: Write the report
        if: ${{ !cancelled() }}
        run: ckptbuild report

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: checkpoints
          path: |
            build/
            ckptbuild.lock
            ckptbuild-report.html
          compression-level: 0 # weights hardly compress
