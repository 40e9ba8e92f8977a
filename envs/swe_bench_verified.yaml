# The evaluation set. Each row names its own image and test script.
hub: SWE-bench/SWE-bench_Verified
split: test
held_out: [swe_bench_verified]  # This makes jobs refuse to train on it.
rows: 500
