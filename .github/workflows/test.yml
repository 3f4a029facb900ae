name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        pandas: [pandas, pandas<3]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
          cache: pip
      - run: echo "${{ matrix.pandas }}" > "$RUNNER_TEMP/constraints.txt"
      - run: PIP_CONSTRAINT="$RUNNER_TEMP/constraints.txt" make test
