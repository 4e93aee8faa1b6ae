name: Test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 4 * * 1" # A new release of torch can break what has not changed.
  workflow_call:

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [lint docs, test, test-slow, test-xla, test-torch-oldest, test-torch-newest]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }}
        env:
          PIP_NO_CACHE_DIR: "1" # torch is large, and the runner's disk is small.
