#!/usr/bin/env bash
# Resolves the `gpu` extra into requirements-gpu.txt, or the file $1. Pins that still hold are kept.
set -euo pipefail
output=$(realpath "${1:-$(dirname "$0")/requirements-gpu.txt}")
cd "$(dirname "$0")/.."
index=${PIP_INDEX_URL:-$(.venv/bin/pip config get global.index-url 2>/dev/null || true)}
UV_NATIVE_TLS=1 .venv/bin/uv pip compile -q pyproject.toml --extra gpu --no-header --no-annotate \
  --python-version 3.12 --python-platform x86_64-manylinux_2_39 \
  ${index:+--default-index "$index"} --output-file "$output"
