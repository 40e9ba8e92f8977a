#!/usr/bin/env bash
# Runs uv with the package index that pip is set to use. Where uv is not installed, this keeps a
# copy in the user's cache. Usage: launch/uv.sh [uv arguments]
set -euo pipefail
own=${XDG_CACHE_HOME:-$HOME/.cache}/autocompact/uv

# Inside the checkout, pyenv would follow .python-version to a Python that it may not have.
python3_elsewhere() { (cd / && python3 "$@"); }

if ! uv=$(command -v uv); then
  uv=$own/bin/uv
  if [ ! -x "$uv" ]; then
    python3_elsewhere -m venv --clear "$own" >&2
    "$own/bin/pip" install -q uv >&2
  fi
fi
index=${PIP_INDEX_URL:-$(python3_elsewhere -m pip config get global.index-url 2>/dev/null || true)}
[ -z "$index" ] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}
UV_SYSTEM_CERTS=1 exec "$uv" "$@"
