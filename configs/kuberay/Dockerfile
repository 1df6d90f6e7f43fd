# From the repository's root: docker build -f configs/kuberay/Dockerfile -t slotbook:0.5.0 .
# The slim image will not do: vLLM compiles kernels as it starts, and needs a C compiler. CUDA comes with its wheels.
FROM python:3.11-bookworm

WORKDIR /usr/src/slotbook
COPY pyproject.toml requirements.txt README.md ./
COPY cluster cluster
COPY serve_app serve_app
RUN pip install --no-cache-dir --constraint requirements.txt '.[vllm]'
COPY configs/keep-driver.sh configs/kuberay/sidecar.sh /usr/local/bin/

# Without that file in its HOME, Ray asks cloud metadata addresses where it is, statistics or not.
RUN useradd --uid 1000 --create-home slotbook && echo {} > /home/slotbook/ray_bootstrap_config.yaml
ENV HOME=/home/slotbook
ENV RAY_USAGE_STATS_ENABLED=0

ENV CUDA_DEVICE_ORDER=PCI_BUS_ID
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Some clusters mount the NVIDIA driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

USER 1000
WORKDIR /home/slotbook
