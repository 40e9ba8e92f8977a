#!/usr/bin/env bash
# Makes .venv with one extra of this checkout, and installs system packages that are missing.
# Its Python is that of .python-version, unless PYTHON names another.
# Usage: launch/setup.sh EXTRA [PROGRAM:DEBIAN_PACKAGE ...]
set -euo pipefail
cd "$(dirname "$0")/.."
extra=${1:-train}

needs=(bwrap:bubblewrap git:git "${@:2}")
# slirp4netns gives a task's set-up its network. No test of the default tier needs one.
[ "$extra" = test ] || needs+=(slirp4netns:slirp4netns)
missing=()
for need in "${needs[@]}"; do
  command -v "${need%%:*}" >/dev/null || missing+=("${need##*:}")
done
if [ ${#missing[@]} -gt 0 ]; then
  as_root=()
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  if ! command -v apt-get >/dev/null || ! command -v "${as_root[0]:-true}" >/dev/null; then
    echo "Please install: ${missing[*]}" >&2
    exit 1
  fi
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -y -qq "${missing[@]}"
fi

stamp=.venv/.installed-$extra
python=${PYTHON:-$(cat .python-version)}
wanted=$(cat pyproject.toml launch/setup.sh - <<<"$python" | sha256sum)
# The `dev` extra includes every other.
! grep -qsxF "$wanted" "$stamp" .venv/.installed-dev || exit 0

# uv downloads a missing Python from GitHub. Many clusters reach only package mirrors, so
# conda-forge is the second source.
find_python() { launch/uv.sh python find --system "$python"; }
if ! interpreter=$(find_python 2>/dev/null); then
  if launch/uv.sh python install --no-bin "$python"; then
    interpreter=$(find_python)
  elif command -v micromamba >/dev/null; then
    prefix=${XDG_CACHE_HOME:-$HOME/.cache}/autocompact/python-$python
    interpreter=$prefix/bin/python
    [ -x "$interpreter" ] || micromamba create -y -q -p "$prefix" -c conda-forge "python=$python"
  else
    echo "Python $python is missing and could not be fetched: install it, or set PYTHON." >&2
    exit 1
  fi
fi

minor='import sys; print(sys.version_info[:2])'
if [ "$(.venv/bin/python -c "$minor" 2>/dev/null)" != "$("$interpreter" -c "$minor")" ]; then
  launch/uv.sh venv -q --clear --python "$interpreter" .venv
fi
echo "Installing autocompact[$extra] into .venv" >&2
launch/uv.sh pip install -q --compile-bytecode --python .venv/bin/python --editable ".[$extra]"
echo "$wanted" >"$stamp"
