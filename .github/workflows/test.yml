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
