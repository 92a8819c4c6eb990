# gpustream and its server, InfluxDB 2, Kafka and Grafana on one machine, for trying them together.
# The GPUs are simulated unless GPU_SOURCE=auto is set and `gpus: all` is uncommented.
# The ports are open to this machine only, since the default credentials are public.
services:
  gpustream:
    build: .
    command: [run, /etc/gpustream/node.yaml]
    volumes:
      - ./pipelines:/etc/gpustream:ro
      - gpustream-state:/var/lib/gpustream
    environment:
      GPU_SOURCE: ${GPU_SOURCE:-simulated}
      NODE_NAME: ${NODE_NAME:-compose}
      INFLUX_URL: http://influxdb:8086
      INFLUX_TOKEN: &token ${INFLUX_TOKEN:-gpustream-demo-token}
      KAFKA_BROKERS: kafka:19092
    # gpus: all
    # Without these three it cannot read the kernel log, and raises a `source_down` warning.
    # devices: ["/dev/kmsg:/dev/kmsg:r"]
    # cap_add: [SYSLOG]
    # user: root
    depends_on: [influxdb, kafka]
    restart: unless-stopped

  server:
    build: .
    command: [server, --listen, ":9410", --state-dir, /var/lib/gpustream, --brokers, "kafka:19092", --topic, gpu.telemetry]
    ports: ["127.0.0.1:9410:9410"]
    volumes:
      - server-state:/var/lib/gpustream
    environment:
      GPUSTREAM_AGENT_TOKEN: ${GPUSTREAM_AGENT_TOKEN:-gpustream-demo-agents}
      GPUSTREAM_TOKEN: ${GPUSTREAM_TOKEN:-gpustream-demo}
    depends_on: [kafka]
    restart: unless-stopped

  influxdb:
    image: influxdb:2.7
    ports: ["127.0.0.1:8086:8086"]
    volumes:
      - influxdb-data:/var/lib/influxdb2
      - influxdb-config:/etc/influxdb2
    environment:
      DOCKER_INFLUXDB_INIT_MODE: setup
      DOCKER_INFLUXDB_INIT_USERNAME: admin
      DOCKER_INFLUXDB_INIT_PASSWORD: ${INFLUX_PASSWORD:-gpustream-demo}
      DOCKER_INFLUXDB_INIT_ORG: lab
      DOCKER_INFLUXDB_INIT_BUCKET: gpus
      DOCKER_INFLUXDB_INIT_ADMIN_TOKEN: *token

  kafka:
    image: apache/kafka:4.1.1
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://localhost:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1

  grafana:
    image: grafana/grafana:12.2.0
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/var/lib/grafana/dashboards:ro
    environment:
      INFLUX_TOKEN: *token
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/gpus.json
    depends_on: [influxdb]

volumes:
  gpustream-state:
  server-state:
  influxdb-data:
  influxdb-config:
