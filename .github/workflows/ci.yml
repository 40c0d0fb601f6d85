name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements-*.txt
      # The runner promises 14 GB. Where PyPI is the only index, .venv has a CUDA build of torch too.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: bash .ci/run
