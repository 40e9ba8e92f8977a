#!/usr/bin/env bash
# Everything that the tests need, beside the project itself.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh dev ip:iproute2 g++:g++ shellcheck:shellcheck
# Only for Qwen's real vocabulary, which its makers ship in this package.
.venv/bin/python -c 'from importlib.metadata import version; version("qwen-agent")' 2>/dev/null ||
  .venv/bin/pip install -q --no-deps qwen-agent==0.0.34
if [ ! -x .venv/llama/bin/llama-server ] && command -v micromamba >/dev/null; then
  micromamba create -y -q -p "$PWD/.venv/llama" -c conda-forge 'llama.cpp=*=cpu*'
fi
