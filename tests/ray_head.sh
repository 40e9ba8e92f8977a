#!/usr/bin/env bash
# Starts a Ray head with three logical GPUs, then runs a command. Run it under isolated.sh.
set -euo pipefail
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0  # One node, on loopback: no search for an outside address.
RAY_enable_worker_prestart=false RAY_prestart_worker_first_driver=false \
  ray start --head --node-ip-address 127.0.0.1 --num-cpus 16 --num-gpus 3 \
  --object-store-memory 300000000 --disable-usage-stats >/dev/null
"$@"
