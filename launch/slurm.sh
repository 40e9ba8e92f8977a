#!/usr/bin/env bash
# Starts Ray on a Slurm allocation, checks it, and runs a recipe until it is done.
# Activate an environment with the `gpu` extra, which every node must see at the same path. Then:
#   sbatch launch/slurm.sh grpo_swegym out=/shared/grpo [key=value ...]
#SBATCH --job-name=autocompact
#SBATCH --nodes=3
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=7-00:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@900
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# Secrets reach the nodes through the environment, which srun passes on.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_ADDRESS=${nodes[0]}:6379

steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true' EXIT
start() {
  srun --nodes=1 --ntasks=1 --overlap --cpus-per-task="$SLURM_CPUS_ON_NODE" --nodelist="$1" \
    ray start --block --node-name="$1" "${@:2}" &
  steps+=($!)
}
wait_for() {
  local count='import ray; ray.init(log_to_driver=False); print(len(ray.nodes()))'
  for _ in $(seq 60); do
    [ "$(timeout 60 python -c "$count" 2>/dev/null)" != "$1" ] || return 0
    sleep 5
  done
  echo "Ray did not start on $1 nodes." >&2
  exit 1
}
start "${nodes[0]}" --head --port=6379
wait_for 1
for node in "${nodes[@]:1}"; do
  start "$node" --address="$RAY_ADDRESS"
done
wait_for "${#nodes[@]}"

autocompact doctor "$@"
for _ in $(seq "${RETRIES:-10}"); do
  # Before the time limit only this script gets SIGTERM, so Ray is still there for the job to save.
  autocompact run "$@" &
  job=$!
  trap 'kill -TERM "$job"; wait "$job"; exit' TERM
  wait "$job" && exit 0
  status=$?
  [ "$status" = 75 ] || break # 75: a part of the cluster died, and the run can resume.
  sleep 30
done
exit "$status"
