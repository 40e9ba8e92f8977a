#!/usr/bin/env bash
# Usage: launch/test.sh [pytest arguments]. `launch/test.sh -m slow` runs the slow suite.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup-tests.sh
PATH=$PWD/.venv/bin:$PATH:$PWD/.venv/llama/bin:$PWD/.venv/apptainer/bin exec pytest "$@"
