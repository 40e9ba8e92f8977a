#!/usr/bin/env bash
# Starts a Ray head with three logical GPUs, then runs a command. Run it under isolated.sh.
set -euo pipefail
RAY_enable_worker_prestart=false RAY_prestart_worker_first_driver=false \
  ray start --head --node-ip-address 127.0.0.1 --num-cpus 16 --num-gpus 3 \
  --object-store-memory 300000000 --disable-usage-stats >/dev/null
"$@"
