# The published set for collection. Only this split has ready images.
hub: nebius/SWE-rebench
split: filtered
held_out: [swe_bench_verified]
