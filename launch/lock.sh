#!/usr/bin/env bash
# Resolves the `gpu` extra into requirements-gpu.txt, or the file $1. Pins that still hold are kept.
set -euo pipefail
output=$(realpath "${1:-$(dirname "$0")/requirements-gpu.txt}")
cd "$(dirname "$0")/.."
launch/uv.sh pip compile -q pyproject.toml --extra gpu --no-header --no-annotate \
  --python-version "$(cat .python-version)" --python-platform x86_64-manylinux_2_39 \
  --output-file "$output"
