#!/usr/bin/env bash
# Starts two Ray nodes with two logical GPUs each, then runs a command. Run it under isolated.sh.
set -euo pipefail
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
export RAY_enable_worker_prestart=false RAY_prestart_worker_first_driver=false
# Ray takes loopback addresses other than 127.0.0.1 as given. Its own search for an outside address
# finds no route in the namespace.
node=(--num-cpus 16 --num-gpus 2 --object-store-memory 300000000)
ray start --head --node-ip-address 127.0.0.2 --node-name first "${node[@]}" \
  --disable-usage-stats >/dev/null
# With one folder for both, each node would unpack an upload over the other's.
second=$(mktemp -d /tmp/ray.XXXX)
trap 'rm -rf "$second"' EXIT
ray start --address 127.0.0.2:6379 --node-ip-address 127.0.0.3 --node-name second "${node[@]}" \
  --temp-dir "$second" \
  --dashboard-agent-listen-port 52366 --min-worker-port 20000 --max-worker-port 24999 >/dev/null
"$@"
