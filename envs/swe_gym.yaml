# The published training set for GRPO.
hub: SWE-Gym/SWE-Gym
split: train
rows: 2438
held_out: [swe_bench_verified]

# The rows name no test command, so these come from SWE-Gym's harness (SWE-Gym/SWE-Bench-Fork at
# 242429c). The test patch's files are appended to each command. `install` is the part of that
# harness's reinstall step that installs the repository itself. The rest of that step is left out,
# because it fetches what the image already has.
repositories:
  bokeh/bokeh:
    test_cmd: pytest -rA -n0
    # There is no reinstall step, because it builds BokehJS, which needs a package registry.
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
    # There is no reinstall step, because it runs pdm, which needs a package registry.
  python/mypy:
    test_cmd: pytest -n0 -rA -k
    test_cmd_by_version:
      "1.7": pytest -rA -k
      "1.8": pytest -rA -k
      "1.9": pytest -rA -k
      "1.10": pytest -rA -k
      "1.11": pytest -rA -k
    selects_cases: true  # Append the names of the test patch's `[case ...]` blocks, not its files.
    install: python -m pip install -e .
