name: Build

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    # It has Open MPI 4.1, which the tests are written for.
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: docker://rhysd/actionlint:1.7.12
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: rustup update stable
      - uses: Swatinem/rust-cache@v2
      - run: .ci/run
      - run: cargo doc --workspace --no-deps
        env:
          RUSTDOCFLAGS: --deny warnings

  packages:
    strategy:
      fail-fast: false
      matrix:
        # A binary needs a C library as new as that of the system that built it.
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: rustup update stable
      - uses: Swatinem/rust-cache@v2
        with:
          # The container that builds the wheel has an older C library, so it must not reuse this.
          workspaces: . -> target-binary
      - name: Build the binary
        run: cargo install --locked --path crates/cli --root dist --target-dir target-binary
      - name: Check its kernels
        run: dist/bin/flcnn devices --self-test
      - name: Build the wheel
        uses: PyO3/maturin-action@v1
        with:
          args: --release --out wheels
          manylinux: 2_28
      - name: Test the wheel
        run: |
          python -m pip install wheels/*.whl -r crates/python/tests/requirements.txt
          python -m pytest
      - uses: actions/upload-artifact@v7
        with:
          name: flcnn-${{ matrix.system }}
          path: |
            dist/bin/
            wheels/
