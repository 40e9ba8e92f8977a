#!/usr/bin/env bash
# Runs a command with loopback as its only network, and ends all that it started when it ends.
set -euo pipefail
as_user=()
[ "$(id -u)" = 0 ] || as_user=(--map-root-user)
export RAY_USAGE_STATS_ENABLED=0 WANDB_MODE=offline HF_HUB_OFFLINE=1 GLOO_SOCKET_IFNAME=lo
export OMP_NUM_THREADS=1 AUTOCOMPACT_ISOLATED=1
exec unshare "${as_user[@]}" --net --uts --pid --fork --kill-child --mount-proc \
  bash -c 'ip link set lo up && hostname localhost && "$@"' isolated "$@"
