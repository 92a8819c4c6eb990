apiVersion: v2
name: gpustream
description: Watches NVIDIA and AMD GPUs, serves their metrics, and tells people and Kubernetes about faults
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
