# Builds the wheels on the real systems, with their own compilers, and tests them there. It publishes nothing.
name: Wheels

on:
  push:
    tags: ["v*"]
  schedule:
    - cron: "0 4 * * 1" # for torch's nightly
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.system }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install --upgrade pip && python -m pip install --group audit
      - run: python -m cibuildwheel --output-dir dist
      - run: abi3audit --strict dist/*abi3*.whl
      - uses: actions/upload-artifact@v5
        with:
          name: wheels-${{ matrix.system }}
          path: dist/*.whl

  test:
    needs: build
    if: ${{ !cancelled() }} # one system's failure leaves the others to be tested
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, windows-latest, macos-latest]
        torch:
          - { python: "3.10", install: "torch==2.6.0 --index-url https://download.pytorch.org/whl/cpu" }
          - { python: "3.11", install: "torch --index-url https://download.pytorch.org/whl/cpu" }
          - { python: "3.13", install: "--pre torch --index-url https://download.pytorch.org/whl/nightly/cpu" }
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.torch.python }}
      - uses: actions/download-artifact@v6
        with:
          name: wheels-${{ matrix.system }}
          path: dist
      - run: |
          python -m pip install --upgrade pip
          python -m pip install ${{ matrix.torch.install }}
          python -m pip install --no-index --no-deps --find-links dist anyattn
          python -m pip install "anyattn[examples]" --group test
      - run: anyattn doctor
      - run: python examples/train_lora.py --device cpu --size 32 --pretrain-steps 20 --steps 5
      - run: python -m pytest -n auto -m "not gpu"
