"""`python -m benchmarks NAME` prints one JSON line per case. A `ratio` above 1 is in our favour."""

import argparse
import importlib
import json

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("name", choices=["update", "rollout", "async", "scale", "sandbox", "report"])
parser.add_argument("cases", nargs="*", help="only these; by default, all that can run here")
arguments = parser.parse_args()
benchmark = importlib.import_module(f"benchmarks.{arguments.name}")
if unknown := set(arguments.cases) - set(benchmark.CASES):
    parser.error(f"{', '.join(sorted(unknown))}: the cases are {', '.join(benchmark.CASES)}")
for case in benchmark.measure(arguments.cases or [*benchmark.CASES]):
    print(json.dumps(case), flush=True)
