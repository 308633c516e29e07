# One image for nodes, gateways and etcd. From the checkout's root:
#   docker build --file deploy/Dockerfile --tag dsec .
FROM rust:1.95-bookworm AS build
COPY . /source
WORKDIR /source
RUN apt-get update && apt-get install --yes --no-install-recommends nodejs npm
RUN cargo build --release --locked -p dsec && scripts/install-criu /source/target/release/criu

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        apparmor btrfs-progs ca-certificates e2fsprogs etcd-server libnet1 libnl-3-200 libprotobuf-c1 ovmf qemu-system-x86 \
    && rm -r /var/lib/apt/lists/*
COPY --from=build /source/target/release/dsec /source/target/release/criu /usr/local/bin/
# CRIU links to whichever optional libraries the first stage has, so see that this one has them too.
RUN criu --version
ENTRYPOINT ["dsec"]
