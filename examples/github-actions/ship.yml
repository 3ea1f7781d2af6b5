# For a repository whose checkpoints are elsewhere. Where they are, build with the same cache and commit the lock.
# Copy this file to .github/workflows/. Set the repository variables CKPTBUILD_GIT_URL (ckptbuild's git URL, with @ and
# a tag or commit after it) and CKPTBUILD_CACHE (such as s3://team/cache), and the two secrets below.
name: Ship

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency: ship # one build at a time may publish

jobs:
  ship:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"

      - name: Install ckptbuild
        env:
          URL: ${{ vars.CKPTBUILD_GIT_URL }}
        run: pip install "ckptbuild[remote] @ git+${URL:?set the repository variable CKPTBUILD_GIT_URL}"

      # The averages need the checkpoints, so they must be up to date in the lock. Put your own targets' names here.
      - name: Check the lock
        run: ckptbuild status --check --lock-only average

      - name: Pull the averages, then export and publish
        env:
          CKPTBUILD_CACHE: ${{ vars.CKPTBUILD_CACHE }}
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        run: |
          ckptbuild pull average
          ckptbuild build --summary "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        with:
          name: outputs
          path: |
            build/
            ckptbuild.lock
          compression-level: 0 # weights hardly compress
