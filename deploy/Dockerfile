# From the repository's root: docker build -f deploy/Dockerfile -t inflight:0.1.0 .
FROM python:3.12-slim

# Triton compiles its launchers with a C compiler. CUDA's libraries come with torch.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY inflight inflight
RUN pip install --no-cache-dir --constraint constraints.txt '.[replicas]' \
    && useradd --uid 1000 --home-dir /models --create-home inflight

# GKE mounts NVIDIA's driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Without a GPU the start then fails, where it would serve slowly from the CPU. --device overrides this.
ENV INFLIGHT_DEVICE=cuda

# Models and compiled kernels are kept under the home folder.
USER 1000
WORKDIR /models
ENV HOME=/models NUMBA_CACHE_DIR=/models/.cache/numba
VOLUME /models
EXPOSE 8000
ENTRYPOINT ["inflight", "serve", "--host", "0.0.0.0"]
