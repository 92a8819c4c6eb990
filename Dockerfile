FROM python:3.12-slim
COPY . /src
RUN pip install --no-cache-dir '/src[kubelet]' && rm -r /src
# Asks NVIDIA's container runtime for NVML, and nothing else.
ENV NVIDIA_DRIVER_CAPABILITIES=utility
RUN install -d -o nobody /var/lib/gpustream
ENV STATE_DIRECTORY=/var/lib/gpustream
USER 65534:65534
ENTRYPOINT ["gpustream"]
CMD ["run"]
