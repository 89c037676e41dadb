# docs/docker.md has the commands.
FROM python:3.12-slim-bookworm

# Triton compiles with gcc whenever a server meets a new model or card. CUDA's libraries come with torch.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /src
COPY pyproject.toml README.md ./
COPY kernels kernels
COPY patches patches
COPY placement placement
COPY strata_vllm strata_vllm
RUN pip install --no-cache-dir . \
    && useradd --uid 1000 --create-home --home-dir /data strata

# Downloads, compiled kernels and Strata's state all go under the home folder.
ENV HOME=/data NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER strata
WORKDIR /data
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["vllm", "serve", "--plugin", "strata", "--host", "0.0.0.0"]
