name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is the default.
          python-version: |
            3.10
            3.11
            3.12
            3.13
            3.14t
            3.14
            3.15
      - name: Make room for two builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: bash .ci/run

  wheels:
    if: startsWith(github.ref, 'refs/tags/')
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: wheelhouse/*.whl
