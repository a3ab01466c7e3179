name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: mamba-org/setup-micromamba@v2
      # Linux's torch brings CUDA, and it is installed twice.
      - name: Free some disk
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run

  bounds:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        end: [lowest, image]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The image's Python, and the oldest one. The last is the default.
          python-version: |
            3.12
            3.11
      - name: Free some disk
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make test-bounds END=${{ matrix.end }}
