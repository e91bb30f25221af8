# A small image to train in. It holds nothing of the provider, which ships its agent with each job.
#
#   docker build -t zernel-train -f docker/train.Dockerfile docker
#
# For NVIDIA GPUs, add `--build-arg TORCH_BACKEND=cu128`, or whichever CUDA version the driver allows.
FROM python:3.12-slim-bookworm AS train
ARG TORCH_BACKEND=cpu
RUN pip install --no-cache-dir "uv>=0.9,<1" \
    && uv pip install --system --no-cache --compile-bytecode --torch-backend "${TORCH_BACKEND}" \
        "numpy>=2,<3" "scikit-learn>=1.5,<2" "torch>=2.8,<3" \
    && pip uninstall --yes uv \
    && useradd --create-home --uid 1000 --shell /bin/bash --password '*' trainer

# For compose.yaml: the same, as an SSH host.
FROM train AS host
# The package makes host keys, which an image must not hold.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-server procps \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && install -d -o trainer -g trainer /mnt/models
COPY --chmod=755 make-keys start-host /usr/local/bin/
CMD ["start-host"]

# The last stage is the one that is built by default.
FROM train
USER 1000
WORKDIR /home/trainer
