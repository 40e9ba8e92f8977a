# The published training set for GRPO.
hub: SWE-Gym/SWE-Gym
split: train
rows: 2438
held_out: [swe_bench_verified]

# The rows name no test command. These are the ones of SWE-Gym's harness (SWE-Gym/SWE-Bench-Fork at
# 242429c), to which the test patch's files are appended. `install` is the part of that harness's
# reinstall step that concerns the repository itself; the rest fetches what the image already has.
repositories:
  bokeh/bokeh:
    test_cmd: pytest -rA -n0
    # No reinstall: it would build BokehJS, which needs a package registry.
  conan-io/conan:
    test_cmd: pytest -n0 -rA
    exports: ["export PYTHONPATH=${PYTHONPATH:-}:/testbed"]
  dask/dask:
    test_cmd: pytest -n0 -rA --color=no
    install: python -m pip install -e .
  facebookresearch/hydra:
    test_cmd: pytest -rA --tb=long
    install: python -m pip install -e .
  getmoto/moto:
    test_cmd: pytest -n0 -rA
    install: make init
  iterative/dvc:
    test_cmd: pytest -rA
    install: python -m pip install -e .
  modin-project/modin:
    test_cmd: pytest -n0 -rA
    install: python -m pip install -e .
  pandas-dev/pandas:
    test_cmd: pytest -rA --tb=long
    install: python -m pip install -ve . --no-build-isolation -Ceditable-verbose=true
  project-monai/monai:
    test_cmd: pytest -rA
    install: python setup.py develop
  pydantic/pydantic:
    test_cmd: pytest -rA --tb=short -vv -o console_output_style=classic --no-header
    log_parser: parse_log_pytest_v2
    exports: ['export PATH="$HOME/.local/bin:$PATH"']
    # No reinstall: it resolves dependencies with pdm, which needs a package registry.
  python/mypy:
    test_cmd: pytest -n0 -rA -k
    test_cmd_by_version:
      "1.7": pytest -rA -k
      "1.8": pytest -rA -k
      "1.9": pytest -rA -k
      "1.10": pytest -rA -k
      "1.11": pytest -rA -k
    selects_cases: true  # The names of the test patch's `[case ...]` blocks follow, not its files.
    install: python -m pip install -e .
