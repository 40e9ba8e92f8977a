# The evaluation set. Each row names its own image and test script.
hub: SWE-bench/SWE-bench_Verified
split: test
held_out: [swe_bench_verified]  # So that training on it is refused.
rows: 500
