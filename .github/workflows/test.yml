name: test

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - name: Keep GPT-2's weights between runs
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: huggingface-gpt2
      - run: make test
      - run: make release-check
        if: github.ref_type == 'tag'

  # A student's install, and a short test of it. On macOS the extra adds nothing, and the shipped PTX runs.
  first-steps:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - name: Limit paths to 260 characters, as Windows does by default
        if: runner.os == 'Windows'
        run: Set-ItemProperty HKLM:\SYSTEM\CurrentControlSet\Control\FileSystem LongPathsEnabled 0
      - run: python -m pip install ".[nvrtc]" pytest
      - run: gpt2lab doctor
      - run: python -m pytest tests/test_first_steps.py
