name: company-worker

x-worker: &worker
  build: .
  image: company-worker
  init: true
  read_only: true
  cap_drop: [ALL]
  environment:
    COMPANY_WORKER__AMQP__URL: amqp://${RABBITMQ_USER:-worker}:${RABBITMQ_PASSWORD:-change-me}@rabbitmq
    COMPANY_WORKER__AMQP__MANAGEMENT_URL: http://rabbitmq:15672
    COMPANY_WORKER__MONGO__URL: mongodb://${MONGODB_USER:-worker}:${MONGODB_PASSWORD:-change-me}@mongodb
    COMPANY_WORKER_CONFIG: /settings/company-worker.toml
    # Blank leaves these to the settings file.
    COMPANY_WORKER__WORKER__CONSUMERS: ${WORKER_CONSUMERS:-}
    COMPANY_WORKER__HTTP__TOKEN: ${LOCK_TOKEN:-}

services:
  # Replicas share a backlog, since the broker below gives each message a time.
  worker:
    <<: *worker
    restart: unless-stopped
    # Longer than worker.drain_timeout.
    stop_grace_period: 35s
    # Each replica gets a free port: see `docker compose port worker 8080`.
    ports: ["127.0.0.1::8080"]
    # A replica stays under 256 MiB. The rest is for a command that is run beside it.
    mem_limit: 384m
    volumes:
      # The whole folder, because an editor replaces a file, which a mount of that file would miss.
      - ./deploy/compose:/settings:ro
      # For large messages and the temporary files of dedupe. A tmpfs would count as memory.
      - /tmp
    depends_on:
      rabbitmq: {condition: service_healthy}
      mongodb: {condition: service_healthy}

  rabbitmq:
    image: rabbitmq:4.2-management
    # The broker files its data under its host name.
    hostname: rabbitmq
    restart: unless-stopped
    stop_grace_period: 60s
    environment:
      RABBITMQ_DEFAULT_USER: ${RABBITMQ_USER:-worker}
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:-change-me}
    ports:
      - 127.0.0.1:${RABBITMQ_PORT:-5672}:5672
      - 127.0.0.1:${RABBITMQ_MANAGEMENT_PORT:-15672}:15672
    volumes:
      - rabbitmq:/var/lib/rabbitmq
      - ./deploy/rabbitmq.conf:/etc/rabbitmq/conf.d/20-company-worker.conf:ro
    healthcheck:
      # The port opens last. RabbitMQ's own tools, run as root during a first start, can leave a
      # cookie that the server cannot read.
      test: [CMD, bash, -c, "</dev/tcp/rabbitmq/5672"]
      interval: 5s
      start_period: 120s

  mongodb:
    image: mongo:8.0
    hostname: mongodb
    restart: unless-stopped
    stop_grace_period: 60s
    environment:
      # With the image's own value, 8.0 refuses to start on Linux 6.19 to 7.0.13 (SERVER-121912).
      GLIBC_TUNABLES: glibc.pthread.rseq=1
      MONGO_INITDB_ROOT_USERNAME: ${MONGODB_USER:-worker}
      MONGO_INITDB_ROOT_PASSWORD: ${MONGODB_PASSWORD:-change-me}
    ports:
      - 127.0.0.1:${MONGODB_PORT:-27017}:27017
    volumes:
      - mongodb:/data/db
    healthcheck:
      # By name, because at its first start the image runs a temporary server on loopback.
      test: [CMD, bash, -c, "</dev/tcp/mongodb/27017"]
      interval: 5s
      start_period: 120s

  # docker compose run --rm example
  example:
    <<: *worker
    profiles: [example]
    depends_on:
      worker: {condition: service_healthy}
    volumes:
      - ./deploy/compose:/settings:ro
      - ./examples:/examples:ro
    entrypoint: [sh, -ec]
    command:
      - |
        company-worker publish /examples/companies.jsonl
        until company-worker show 示例科技股份有限公司 2>/dev/null | grep -q news.example; do sleep 0.2; done
        company-worker status
        company-worker show 示例科技股份有限公司

volumes:
  rabbitmq:
  mongodb:
