#!/usr/bin/env bash
# Collection, SFT, GRPO and evaluation of a tiny model. Usage: launch/quickstart.sh [key=value ...]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/launch/setup.sh" train
exec "$root/.venv/bin/autocompact" run "$root/recipes/quickstart.yaml" "$@"
