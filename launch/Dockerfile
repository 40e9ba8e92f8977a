# For every node of a cluster. From the checkout: docker build -f launch/Dockerfile -t autocompact .
# vLLM and DeepSpeed compile kernels as they start, so this has CUDA's compiler.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
    ca-certificates docker.io git ibverbs-providers python3-venv wget \
 && rm -rf /var/lib/apt/lists/*

# uv fetches the project's Python, and installs verl, which pip refuses on it.
WORKDIR /opt/autocompact
COPY .python-version ./
ENV UV_PYTHON_INSTALL_DIR=/opt/python UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
RUN python3 -m venv /opt/uv \
 && /opt/uv/bin/pip install --no-cache-dir uv==0.14.0 \
 && /opt/uv/bin/uv venv /opt/venv
ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH
ENV RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1 DS_BUILD_OPS=0
# `ray job stop` would kill a job after 3 seconds, before it has saved.
ENV RAY_JOB_STOP_WAIT_TIME_S=900

COPY launch/requirements-gpu.txt launch/
RUN /opt/uv/bin/uv pip install --no-deps -r launch/requirements-gpu.txt

COPY pyproject.toml README.md .rayignore ./
COPY autocompact autocompact
COPY autocompact_rehearsal autocompact_rehearsal
COPY configs configs
COPY envs envs
COPY judge judge
COPY recipes recipes
RUN /opt/uv/bin/uv pip install --no-deps .
