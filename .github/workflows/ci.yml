name: CI

on:
  push:
    branches: [main]
  pull_request:

jobs:
  checks:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, make test-packages WITH=oldest]
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Let test/loopback make a network namespace
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: ${{ matrix.command }}

  platforms:
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-latest, python: "3.11" }
          - { os: windows-latest, python: "3.11" }
          - { os: ubuntu-latest, python: "3.14" } # The newest that PettingZoo allows.
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install -c constraints.txt torch
      - run: pip install ".[classic,fast,mpe,torchrl]" hypothesis pytest pytest-timeout
      - name: The core tests
        run: >-
          pytest -q test/fast/test_tictactoe.py test/project/test_assumptions.py test/collect/workers/test_policy_in_workers.py
          test/collect/test_collector.py
          test/collect/env/test_{rollout,vector}.py
          test/collect/play/test_policies.py
          test/data/test_{groups,infos,spaces}.py
          test/data/chance/test_random_streams.py
          test/envs/batched/test_batched.py
          test/envs/pettingzoo/test_{drawn_envs,lives}.py
          test/train/test_turns.py
