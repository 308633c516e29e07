x-often: &often {interval: 5s, timeout: 30s, retries: 20}

services:
  main:
    build: .
    command: sleep infinity
    x-default: true
    mem_limit: 128m
    depends_on:
      web: {condition: service_healthy}
  web:
    image: databases
    command: python3 /shop.py serve
    volumes: [./shop.py:/shop.py:ro]
    mem_limit: 128m
    networks: [default, back]
    healthcheck: {<<: *often, test: [CMD, bash, -c, ": </dev/tcp/localhost/80"]}
    depends_on:
      db: {condition: service_healthy}
      cache: {condition: service_healthy}
  db:
    build: db
    volumes: [data:/data, ./db/schema.sql:/schema.sql:ro]
    mem_limit: 256m
    networks: [back]
    healthcheck: {<<: *often, test: pg_isready}
  cache:
    image: databases
    command: redis-server --protected-mode no --save ""
    mem_limit: 64m
    networks: [back]
    healthcheck: {<<: *often, test: redis-cli ping}

networks:
  back: {internal: true}
volumes:
  data:
