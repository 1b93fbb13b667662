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
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Make room for PyTorch, TensorFlow and libtpu
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Require the TPU compiler, so that its tests cannot be skipped
        run: make tpu-compiler
      - run: bash .ci/run
