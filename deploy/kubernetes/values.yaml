# `make manifest` renders gpustream.yaml from the chart with these values.
createNamespace: true
nodeAnnotations:
  enabled: true
