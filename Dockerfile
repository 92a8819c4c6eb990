FROM python:3.12-slim
# AMD's library loads libdrm, which ROCm keeps outside the folder that is mounted from the host.
RUN apt-get update && apt-get install -y --no-install-recommends libdrm2 libdrm-amdgpu1 \
    && rm -r /var/lib/apt/lists/*
COPY . /src
RUN pip install --no-cache-dir '/src[kubelet]' && rm -r /src
# Asks NVIDIA's container runtime for NVML, and nothing else.
ENV NVIDIA_DRIVER_CAPABILITIES=utility
RUN install -d -o nobody /var/lib/gpustream
ENV STATE_DIRECTORY=/var/lib/gpustream
USER 65534:65534
ENTRYPOINT ["gpustream"]
CMD ["run"]
