# From the repository's root: docker build -f docker/Dockerfile -t infctx .
# docker/README.md has the arguments, and the commands to run it.
ARG CUDA_VERSION=13.0.2
# The smallest image: torch brings CUDA's libraries and NVRTC. g++ is for the CPU's kernels, Triton and DeepSpeed.
FROM nvidia/cuda:${CUDA_VERSION}-base-ubuntu24.04

# No versions are pinned, since Ubuntu withdraws each when it is patched.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ python3 python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/*

# The base image has a user 1000 already. The home is open to any id that `docker run --user` names.
RUN useradd --uid 1000 --non-unique --home-dir /home/infctx --no-create-home infctx \
    && install -d -m 1777 /home/infctx /home/infctx/.cache /workspace

ENV PATH=/opt/infctx/venv/bin:${PATH}
WORKDIR /opt/infctx/source

# The libraries come before the source, so that an edit does not download them again.
ARG CUDA_VERSION
ARG TORCH_INDEX_URL=""
COPY requirements.txt ./
RUN python3 -m venv /opt/infctx/venv \
    && release="${CUDA_VERSION%.*}" \
    && index="${TORCH_INDEX_URL:-https://download.pytorch.org/whl/cu${release%.*}${release#*.}}" \
    && torch="$(grep '^torch==' requirements.txt)" \
    && pip install --no-cache-dir --index-url "${index}" "${torch}" \
    && pip install --no-cache-dir --requirement requirements.txt

COPY . .
RUN pip install --no-cache-dir . fla-core==0.6.0 \
    && rm -rf build infctx.egg-info \
    && chmod -R a+rX .

WORKDIR /workspace

# The kernels stay outside the run's cache, where a volume would hide them.
ARG CUDA_ARCHITECTURES=""
ENV INFCTX_PREBUILT_DIR=/opt/infctx/prebuilt
RUN INFCTX_CACHE_DIR="${INFCTX_PREBUILT_DIR}" python -m infctx.cli.prebuild --cuda "${CUDA_ARCHITECTURES}"

ENV HOME=/home/infctx USER=infctx TRITON_CACHE_DIR=/home/infctx/.cache/triton PYTHONUNBUFFERED=1
USER 1000
# As process 1, Python would ignore SIGTERM outside training, and leave ended workers unreaped.
ENTRYPOINT ["tini", "--"]
CMD ["infctx", "--help"]
