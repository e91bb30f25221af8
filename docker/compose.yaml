# A stack for trying the provider: PostgreSQL, Airflow and two SSH hosts without GPUs. See docker/README.md.
name: airflow-zernel

x-airflow: &airflow
  build: {context: .., dockerfile: docker/airflow.Dockerfile, target: examples}
  environment:
    AIRFLOW__API__BASE_URL: http://localhost:${AIRFLOW_PORT:-8080}
    AIRFLOW__API__SECRET_KEY_CMD: cat /keys/api_secret
    AIRFLOW__API_AUTH__JWT_SECRET_CMD: cat /keys/jwt_secret
    AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
    AIRFLOW__CORE__EXECUTOR: LocalExecutor
    AIRFLOW__CORE__FERNET_KEY_CMD: cat /keys/fernet_key
    AIRFLOW__CORE__LOAD_EXAMPLES: "false"
    AIRFLOW__CORE__PARALLELISM: "4"
    AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /keys/passwords.json
    AIRFLOW__DAG_PROCESSOR__REFRESH_INTERVAL: "10"
    AIRFLOW__DATABASE__SQL_ALCHEMY_CONN_CMD: cat /keys/database_url
    # On a busy machine, a new API server takes far more than the usual 5 s to answer the first task, which then fails.
    AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT: "60"
    AIRFLOW_CONN_GPU_POOL: >-
      {"conn_type": "ssh", "host": "gpu1", "login": "trainer",
      "extra": {"key_file": "/keys/id_ed25519", "known_hosts": "/keys/known_hosts"}}
  volumes:
    - airflow-keys:/keys
    - logs:/opt/airflow/logs
    - ./dags:/opt/airflow/dags/mine:ro

x-component: &component
  <<: *airflow
  restart: unless-stopped
  depends_on:
    migrate: {condition: service_completed_successfully}

x-host-image: &host-image
  build: {context: ., dockerfile: train.Dockerfile, target: host}

x-host: &host
  <<: *host-image
  init: true # to reap the processes of detached jobs
  shm_size: 1gb
  restart: unless-stopped
  depends_on:
    keys: {condition: service_completed_successfully}

services:
  keys:
    <<: *host-image
    command: [make-keys, /keys, gpu1, gpu2]
    network_mode: none
    volumes:
      - airflow-keys:/keys/airflow
      - host-keys:/keys/hosts
      - postgres-keys:/keys/postgres

  postgres:
    image: postgres:16
    environment:
      POSTGRES_USER: airflow
      POSTGRES_PASSWORD_FILE: /keys/password
    volumes:
      - postgres-keys:/keys:ro
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the server that sets up a new database answers on the socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, airflow]
      interval: 5s
      retries: 24
    restart: unless-stopped
    depends_on:
      keys: {condition: service_completed_successfully}

  migrate:
    <<: *airflow
    command: [db, migrate]
    depends_on:
      postgres: {condition: service_healthy}

  api-server:
    <<: *component
    command: [api-server]
    ports: ["127.0.0.1:${AIRFLOW_PORT:-8080}:8080"]
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8080/api/v2/monitor/health"]
      interval: 5s
      start_period: 2m

  scheduler:
    <<: *component
    command: [scheduler]
    depends_on:
      api-server: {condition: service_healthy}

  dag-processor:
    <<: *component
    command: [dag-processor]

  triggerer:
    <<: *component
    command: [triggerer]

  gpu1:
    <<: *host
    hostname: gpu1
    volumes: ["host-keys:/keys:ro", "models:/mnt/models", "gpu1-home:/home/trainer"]

  gpu2:
    <<: *host
    hostname: gpu2
    volumes: ["host-keys:/keys:ro", "models:/mnt/models", "gpu2-home:/home/trainer"]

volumes:
  airflow-keys:
  database:
  gpu1-home:
  gpu2-home:
  host-keys:
  logs:
  models:
  postgres-keys:
