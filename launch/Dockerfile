# For every node of a cluster. From the checkout: docker build -f launch/Dockerfile -t autocompact .
# vLLM and DeepSpeed compile kernels as they start, so this has CUDA's compiler.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
    ca-certificates docker.io git ibverbs-providers python3-dev python3-venv wget \
 && rm -rf /var/lib/apt/lists/*

RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1 DS_BUILD_OPS=0

WORKDIR /opt/autocompact
COPY launch/requirements-gpu.txt launch/
RUN pip install --no-cache-dir --no-deps -r launch/requirements-gpu.txt

COPY pyproject.toml README.md .rayignore ./
COPY autocompact autocompact
COPY configs configs
COPY envs envs
COPY judge judge
COPY recipes recipes
RUN pip install --no-cache-dir --no-deps .
