#!/usr/bin/env bash
# Makes .venv with one extra of this checkout, and installs system packages that are missing.
# Usage: launch/setup.sh EXTRA [PROGRAM:DEBIAN_PACKAGE ...]
set -euo pipefail
cd "$(dirname "$0")/.."
extra=${1:-train}

missing=()
for need in bwrap:bubblewrap git:git "${@:2}"; do
  command -v "${need%%:*}" >/dev/null || missing+=("${need##*:}")
done
if [ ${#missing[@]} -gt 0 ]; then
  if ! command -v apt-get >/dev/null; then
    echo "Please install: ${missing[*]}" >&2
    exit 1
  fi
  as_root=()
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -y -qq "${missing[@]}"
fi

stamp=.venv/.installed-$extra
wanted=$(cat pyproject.toml launch/setup.sh | sha256sum)
[ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ] || exit 0

python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11, 4))'; then
  echo "autocompact needs Python 3.11.4 or later: set PYTHON to one." >&2
  exit 1
fi
[ -x .venv/bin/pip ] || "$python" -m venv .venv
echo "Installing autocompact[$extra] into .venv" >&2
# pip honours a local CPU build of torch, and uv resolves the rest in seconds.
.venv/bin/python -c 'import torch' 2>/dev/null || .venv/bin/pip install -q torch==2.13.0
.venv/bin/pip install -q uv
index=$(.venv/bin/pip config get global.index-url 2>/dev/null || true)
index=${PIP_INDEX_URL:-$index}
UV_NATIVE_TLS=1 .venv/bin/uv pip install -q --compile-bytecode --python .venv/bin/python \
  ${index:+--default-index "$index"} --editable ".[$extra]"
echo "$wanted" >"$stamp"
