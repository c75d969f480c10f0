# Prefect, Dask and MinIO on one machine. docs/deployment.md shows how to schedule a build on it.
#   MINIO_PASSWORD=... docker compose -f infra/compose.yaml up --build
# Services listen on the compose network, and are published on the host's loopback alone.
name: shard-etl

# Each service builds an image under its own name, from the same layers. Builds that share a name race for it.
x-etl: &etl
  build: {context: .., dockerfile: infra/Dockerfile}
  restart: unless-stopped
  environment:
    PREFECT_API_URL: http://prefect:4200/api
    AWS_ENDPOINT_URL: http://minio:9000
    AWS_ACCESS_KEY_ID: shard-etl
    AWS_SECRET_ACCESS_KEY: ${MINIO_PASSWORD:?choose a password of 8 or more characters}
    AWS_DEFAULT_REGION: us-east-1

services:
  minio:
    image: ${MINIO_IMAGE:-quay.io/minio/minio:RELEASE.2025-09-07T16-13-09Z}
    # A folder under /data is a bucket.
    entrypoint: [sh, -c, mkdir -p /data/etl && exec minio server /data --address :9000]
    restart: unless-stopped
    environment:
      MINIO_ROOT_USER: shard-etl
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD:?choose a password of 8 or more characters}
      MINIO_UPDATE: "off"
      MINIO_BROWSER: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["minio:/data"]

  prefect:
    <<: *etl
    command: [prefect, server, start, --host, 0.0.0.0]
    environment:
      PREFECT_HOME: /home/etl
      PREFECT_UI_API_URL: http://127.0.0.1:4200/api
    ports: ["127.0.0.1:4200:4200"]
    volumes: ["prefect:/home/etl"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 60

  prefect-worker:
    <<: *etl
    command: [prefect, worker, start, --pool, etl, --type, process, --limit, "5"]
    depends_on:
      prefect: {condition: service_healthy}

  scheduler:
    <<: *etl
    command: [dask, scheduler, --host, scheduler, --port, "8786", --dashboard-address, "127.0.0.1:8787"]

  worker:
    <<: *etl
    command: [dask, worker, "tcp://scheduler:8786", --nthreads, "1", --memory-limit, 2GiB, --no-dashboard]
    depends_on: [scheduler, minio]
    deploy: {replicas: 2}

volumes:
  minio: {}
  prefect: {}
