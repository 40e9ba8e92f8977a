# The published set for collecting SFT data. Only the `filtered` split has prebuilt images.
hub: nebius/SWE-rebench
split: filtered
held_out: [swe_bench_verified]
