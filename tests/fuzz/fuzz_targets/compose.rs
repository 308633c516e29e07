//! A Compose file and its `.env`, as a client reads them. A panic there would end the trainer's process.
#![no_main]

use dsec_sdk::ComposeArgs;

const SEED: &str = r#"A=1 # one
export B="${A:-x}\n"
===
x-base: &base {image: "${B:?why}", restart: on-failure:3}
services:
  db:
    <<: *base
    healthcheck: {test: [CMD, "true"], interval: 1m30s}
    networks: {back: {aliases: [pg], ipv4_address: 10.0.0.9}}
    volumes: ["data:/data:ro", {type: tmpfs, target: /t, tmpfs: {mode: 0755}}]
  web:
    extends: db
    command: >
      sh -c 'serve \$$PORT'
    networks: !reset []
    depends_on: {db: {condition: service_healthy}}
    deploy: {replicas: 2, resources: {limits: {memory: 0.5g}}}
networks: {back: {ipam: {config: [{subnet: 10.0.0.0/24}]}}}
volumes: {data: }
---
services: {web: {environment: [A, C=d], tmpfs: "/run:size=1m"}}
"#;

libfuzzer_sys::fuzz_target!(init: dsec_fuzz::sow([SEED.into()]), |input: &str| {
    let (variables, text) = input.split_once("===\n").unwrap_or(("", input));
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(".env"), variables).unwrap();
    let _ = ComposeArgs::new().directory(folder.path()).text("compose.yaml", text).check();
});
