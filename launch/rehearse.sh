#!/usr/bin/env bash
# Runs the main job on this machine's CPUs: Ray, verl, vLLM and ZeRO-3, with loopback as the only
# network. By default it trains the practice model. Usage: launch/rehearse.sh [key=value ...]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/launch/setup.sh" ray ip:iproute2 g++:g++
export PATH=$root/.venv/bin:$PATH

job=(
  "$root/recipes/grpo_swegym.yaml" "out=$PWD/runs/rehearsal"
  policy.model=practice_base prompts=practice tasks.source=practice_train limits.steps=10
  context.window=176 context.keep_turns=0
  grpo.steps=6 grpo.batch_size=4 grpo.learning_rate=1e-4 grpo.eval_share=0
  cluster.device=cpu cluster.learner_nodes=2 cluster.learner_gpus=1
  cluster.sampler_gpus=1 cluster.tensor_parallel=1 cluster.episode_workers=2
  "$@"
)
python -m autocompact_rehearsal.fetch "${job[@]}"
exec "$root/tests/isolated.sh" "$root/tests/ray_head.sh" ray job submit "${job[@]}"
