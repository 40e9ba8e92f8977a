#!/usr/bin/env bash
# Installs what the tests need. With the argument `default`, it installs only what that tier needs.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ "${1:-}" = default ]; then
  # Without root, bubblewrap can come from conda-forge. launch/test.sh puts this folder on PATH.
  own=${XDG_CACHE_HOME:-$HOME/.cache}/autocompact/bubblewrap
  export PATH=$PATH:$own/bin
  if ! command -v bwrap >/dev/null && [ "$(id -u)" != 0 ] && command -v micromamba >/dev/null; then
    micromamba create -y -q -p "$own" -c conda-forge bubblewrap
  fi
  launch/setup.sh test patch:patch
else
  launch/setup.sh dev ip:iproute2 g++:g++ shellcheck:shellcheck patch:patch openssl:openssl \
    chromium:chromium dockerd:docker.io docker-registry:docker-registry debootstrap:debootstrap \
    skopeo:skopeo umoci:umoci
fi
# The tests read only Qwen's real vocabulary from this package, so its dependencies are left out.
.venv/bin/python -c 'from importlib.metadata import version; version("qwen-agent")' 2>/dev/null ||
  launch/uv.sh pip install -q --python .venv/bin/python --no-deps qwen-agent==0.0.34
[ "${1:-}" != default ] || exit 0

# Makes the folder $1 with conda-forge's packages, unless that was done before.
from_conda_forge() {
  [ -e "$1.done" ] || ! command -v micromamba >/dev/null ||
    { rm -rf "$1" && micromamba create -y -q -p "$PWD/$1" -c conda-forge "${@:2}" && touch "$1.done"; }
}
from_conda_forge .venv/llama 'llama.cpp=*=cpu*'
from_conda_forge .venv/apptainer apptainer

# The parts of the test images. Their Docker daemon needs root, and so does debootstrap.
[ "$(id -u)" = 0 ] || exit 0
from_conda_forge .venv/images/conda --relocate-prefix /opt/miniconda3 conda python=3.11
from_conda_forge .venv/images/testbed --relocate-prefix /opt/miniconda3/envs/testbed python=3.9 pip
if [ ! -e .venv/images/debian.tar ]; then
  root=$PWD/.venv/images/debian
  rm -rf "$root"
  unshare --mount debootstrap --variant=minbase --include=git,patch,procps,python3-pytest \
    bookworm "$root" >/dev/null
  ln -s python3 "$root/usr/bin/python"
  tar -cf "$root.partial" -C "$root" --exclude='./var/cache/apt/*' --exclude='./var/lib/apt/*' \
    --exclude='./usr/share/doc' --exclude='./usr/share/locale' --exclude='./dev/*' .
  mv "$root.partial" "$root.tar"
  rm -rf "$root"
fi
