# Redis, the API and workers, on amd64 or arm64.
#   make .env
#   docker compose up --build --detach --scale worker=2
# Any other OPWELD_* setting can go in .env too.
name: opweld

x-hardened: &hardened
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-opweld: &opweld
  <<: *hardened
  init: true
  env_file:
    - path: .env
      required: false
  depends_on:
    redis:
      condition: service_healthy

x-settings: &settings
  OPWELD_REDIS_URL: redis://:${REDIS_PASSWORD:?run `make .env` first}@redis:6379/0
  OPWELD_DATA_DIR: /data
  TMPDIR: /data

services:
  redis:
    <<: *hardened
    image: redis:7.4-bookworm
    user: redis
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run `make .env` first}
    # Settings come on stdin, which keeps the password out of the process list.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        requirepass "$$REDISCLI_AUTH"
        appendonly yes
        save ""
        rdbcompression no
        maxmemory ${REDIS_MEMORY:-4gb}
        maxmemory-policy noeviction
        END
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      timeout: 3s
      start_period: 60s

  api:
    <<: *opweld
    image: opweld-api
    build:
      context: .
      dockerfile: docker/Dockerfile
      target: api
    environment:
      <<: *settings
      OPWELD_HOST: 0.0.0.0
      OPWELD_PORT: "8000"
      OPWELD_TOKENS: ${OPWELD_TOKENS:?run `make .env` first}
    # On loopback until there is a TLS proxy in front.
    ports:
      - ${API_ADDRESS:-127.0.0.1:8000}:8000
    volumes:
      - api:/data

  worker:
    <<: *opweld
    image: opweld-worker
    build:
      context: .
      dockerfile: docker/Dockerfile
      target: worker
    environment:
      <<: *settings
      # Only the API needs these.
      OPWELD_TOKENS: ""
    # Each replica gets a volume of its own: workers share no disk.
    volumes:
      - /data
    stop_grace_period: 30s
    deploy:
      replicas: ${WORKERS:-1}

volumes:
  redis: {}
  api: {}
