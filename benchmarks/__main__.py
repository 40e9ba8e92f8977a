"""`python -m benchmarks NAME` prints one JSON line per case. A `ratio` above 1 is in our favour."""

import argparse
import importlib
import json

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("name", choices=["sandbox", "report"])
for case in importlib.import_module(f"benchmarks.{parser.parse_args().name}").cases():
    print(json.dumps(case), flush=True)
