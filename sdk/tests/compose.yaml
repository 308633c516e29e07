x-base: &base {image: "db:${TAG:?why}", restart: on-failure:3}
services:
  db:
    <<: *base
    healthcheck: {test: [CMD, "true"], interval: 1m30s}
    networks: {back: {aliases: [pg], ipv4_address: 10.0.0.9}}
    volumes: ["data:/data:ro", {type: tmpfs, target: /t, tmpfs: {mode: 0755}}]
  web:
    extends: db
    command: >
      sh -c 'serve $$PORT'
    networks: !reset []
    depends_on: {db: {condition: service_healthy}}
    deploy: {replicas: 2, resources: {limits: {memory: 0.5g}}}
networks: {back: {ipam: {config: [{subnet: 10.0.0.0/24}]}}}
volumes: {data: }
---
services: {web: {environment: [A, C=d], tmpfs: "/run:size=1m"}}
