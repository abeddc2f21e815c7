# A whole deployment on one host. docs/operations.md says what to change for production.
#
#   export TURNGATE_ADMIN_KEY=$(openssl rand -hex 24) ANTHROPIC_API_KEY=...
#   docker compose up --build --scale worker=3
name: turngate

# A variable without a value is passed on only if the shell has it.
x-proxies: &proxies
  HTTP_PROXY:
  HTTPS_PROXY:
  http_proxy:
  https_proxy:
  NO_PROXY: &direct localhost,127.0.0.1,postgres,temporal,s3,collector${NO_PROXY:+,$NO_PROXY}${no_proxy:+,$no_proxy}
  no_proxy: *direct

x-turngate: &turngate
  # `migrate` builds this image, and the others wait for `migrate`. No registry has it.
  image: turngate:local
  pull_policy: never
  init: true
  volumes:
    - ${TURNGATE_CONFIG:-./infra/turngate.toml}:/etc/turngate/turngate.toml:ro
  environment:
    <<: *proxies
    TURNGATE_CONFIG: /etc/turngate/turngate.toml
    TURNGATE_ADMIN_KEY: ${TURNGATE_ADMIN_KEY:?set it to a secret of 16 characters or more}
    TURNGATE_SECRET_KEYS: ${TURNGATE_SECRET_KEYS:-}
    TURNGATE_LISTEN: 0.0.0.0:7470
    TURNGATE_HTTP_LISTEN: 0.0.0.0:7480
    TURNGATE_OPS_LISTEN: 0.0.0.0:7471
    TURNGATE_DATABASE_URL: postgresql://turngate:${POSTGRES_PASSWORD:-turngate}@postgres:5432/turngate
    TURNGATE_TEMPORAL_ADDRESS: temporal:7233
    TURNGATE_S3_ENDPOINT: http://s3:8333
    TURNGATE_S3_PUBLIC_ENDPOINT: http://127.0.0.1:8333
    TURNGATE_S3_REGION: us-east-1
    TURNGATE_S3_ACCESS_KEY: turngate
    TURNGATE_S3_SECRET_KEY: ${S3_SECRET_KEY:-turngate}
    TURNGATE_OTLP_ENDPOINT: http://collector:4318
    OPENAI_API_KEY: ${OPENAI_API_KEY:-}
    ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:-}

x-server: &server
  <<: *turngate
  restart: unless-stopped
  stop_grace_period: 15s
  depends_on:
    migrate: { condition: service_completed_successfully }
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:7471/readyz')"]
    interval: 5s
    start_period: 30s

x-temporal-tools: &temporal-tools
  image: temporalio/admin-tools:${TEMPORAL_VERSION:-1.31.0}
  entrypoint: [sh, /set-up-temporal.sh]
  volumes:
    - ./infra/set-up-temporal.sh:/set-up-temporal.sh:ro

services:
  postgres:
    image: postgres:17.6
    command: [postgres, -c, max_connections=300]
    restart: unless-stopped
    environment:
      POSTGRES_USER: turngate
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-turngate}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, turngate]
      interval: 2s
      retries: 30

  temporal-schema:
    <<: *temporal-tools
    command: [schema]
    environment:
      SQL_PLUGIN: postgres12
      SQL_HOST: postgres
      SQL_PORT: "5432"
      SQL_USER: turngate
      SQL_PASSWORD: ${POSTGRES_PASSWORD:-turngate}
    depends_on:
      postgres: { condition: service_healthy }

  temporal:
    image: temporalio/server:${TEMPORAL_VERSION:-1.31.0}
    restart: unless-stopped
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: turngate
      POSTGRES_PWD: ${POSTGRES_PASSWORD:-turngate}
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: /etc/temporal/config/dynamicconfig/turngate.yaml
    volumes:
      - ./infra/temporal.yaml:/etc/temporal/config/dynamicconfig/turngate.yaml:ro
    depends_on:
      temporal-schema: { condition: service_completed_successfully }
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "7233"]
      interval: 3s
      retries: 60

  temporal-namespace:
    <<: *temporal-tools
    command: [namespace]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    depends_on:
      temporal: { condition: service_healthy }

  temporal-ui:
    image: temporalio/ui:2.42.1
    restart: unless-stopped
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports: ["127.0.0.1:8233:8080"]
    depends_on:
      temporal: { condition: service_healthy }
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:8080/"]
      interval: 10s

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: [server, -dir=/data, -s3, -ip=s3, -ip.bind=0.0.0.0, -master.peers=none, -master.telemetry=false, -volume.max=0, -master.volumeSizeLimitMB=1024]
    environment:
      AWS_ACCESS_KEY_ID: turngate
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:-turngate}
    ports: ["127.0.0.1:8333:8333"]
    volumes: [s3:/data]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      retries: 30

  jaeger:
    image: jaegertracing/all-in-one:1.74.0
    restart: unless-stopped
    ports: ["127.0.0.1:16686:16686"]
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:14269/"]
      interval: 10s

  # Its image has no shell to run a health check with.
  collector:
    image: otel/opentelemetry-collector-contrib:0.139.0
    restart: unless-stopped
    volumes:
      - ./infra/collector.yaml:/etc/otelcol-contrib/config.yaml:ro
    ports: ["127.0.0.1:8889:8889"]
    depends_on: [jaeger]

  migrate:
    <<: *turngate
    build:
      context: .
      dockerfile: infra/Dockerfile
      args: *proxies
    command: [migrate, --create-bucket]
    depends_on:
      postgres: { condition: service_healthy }
      temporal-namespace: { condition: service_completed_successfully }
      s3: { condition: service_healthy }

  api:
    <<: *server
    command: [api]
    ports: ["127.0.0.1:7470:7470", "127.0.0.1:7480:7480"]
    # It exits as soon as its HTTP answers in flight have ended, and waits ten minutes at most.
    stop_grace_period: 11m

  worker:
    <<: *server
    command: [worker]
    # It exits as soon as its calls in flight have ended. A model call may take an hour.
    stop_grace_period: 61m
    # A sandbox needs these, and they weaken the container: see docs/sandbox.md.
    # security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]

volumes:
  postgres:
  s3:
