#!/usr/bin/env bash
# Installs what one tier of the tests needs, and runs that tier. See docs/testing.md.
# Usage: launch/test.sh [system|slow] [pytest arguments]
set -euo pipefail
cd "$(dirname "$0")/.."

tier=default
if [[ ${1:-} == system || ${1:-} == slow ]]; then
  tier=$1
  shift
fi
for argument in "$@"; do
  [[ $argument != -m* ]] || tier=marks # The caller's own marks may select tests of any tier.
done

cache=${XDG_CACHE_HOME:-$HOME/.cache}/autocompact
export PATH=$PATH:$cache/bubblewrap/bin
launch/setup-tests.sh "$tier"
PATH=$PWD/.venv/bin:$PATH:$PWD/.venv/llama/bin:$PWD/.venv/apptainer/bin

# Each worker has one core, and takes whole files so that their fixtures are made once.
in_parallel() { OMP_NUM_THREADS=1 pytest -n 2 --dist loadfile "$@"; }

case $tier in
default) HF_HUB_OFFLINE=1 in_parallel -m 'not system and not slow' "$@" ;;
slow) exec pytest -m slow "$@" ;;
marks) exec pytest "$@" ;;
system)
  first=0 second=0
  in_parallel -m 'system and not slow and not serial' "$@" || first=$?
  [ "$first" != 2 ] || exit 2 # The run was interrupted.
  pytest -m 'system and not slow and serial' "$@" -n 0 || second=$?
  # pytest exits with 5 if it selects no test. That is a fault only if both calls do.
  [ "$first" != 5 ] || exit "$second"
  [ "$second" != 5 ] || exit "$first"
  exit $((first ? first : second))
  ;;
esac
