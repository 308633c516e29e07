# Every target sets up what it needs. Run make as yourself: the steps that need root use sudo.

SHELL := bash
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.cache/registry/usr/bin:$(CURDIR)/.cache/docker-cli/bin:$(CURDIR)/.cache/seaweedfs/bin:$(or $(CARGO_HOME),$(HOME)/.cargo)/bin:$(PATH)
export DSEC_BIN := $(CURDIR)/target/release/dsec
export DSEC_TEST_ROOTFS := $(CURDIR)/.cache/debian.tar
export DSEC_KERNEL := $(CURDIR)/.cache/kernel/vmlinux

TESTS ?= -m 'not slow and not microvm and not fullvm and not cluster'
CLUSTER_TESTS ?= -m 'cluster and not slow'
GATEWAY_TESTS ?= -k 'test_streaming or test_keys or test_a_cut_at_every_frame'
MICROVM_TESTS ?= -m 'microvm and (lab_ci or kvm_ci)'
FULLVM_TESTS ?= -m 'fullvm_ci and not slow'
INTEGRATION_TESTS ?= -m 'not slow'
UI_TESTS ?= -m 'not slow'
HTTP ?= 127.0.0.1:8080
LAB_TESTS ?= -m '(lab_ci and not microvm) or (kvm_ci and microvm)'
BENCH ?=
OUR_FLATC := $(if $(FLATC),,.cache/flatc/bin/flatc)
FLATC ?= $(abspath $(OUR_FLATC))

ifneq ($(and $(SUDO_UID),$(filter 0,$(shell id -u)),$(filter-out 0,$(shell stat -c %u .))),)
$(error Run make without sudo, or root will own files in your checkout)
endif

.NOTPARALLEL:
.PHONY: help demo demo-ui test test-rust test-e2e test-shards test-full test-faults test-campaign record-probes test-install test-cluster test-integrations test-microvm \
	test-fullvm test-lab test-lab-host test-upgrade fuzz lint bench bench-campaign bench-checkpoints bench-density bench-disk bench-docker-api bench-engine bench-scaling bench-gateway bench-groups bench-microvm bench-prediction \
	bench-search bench-storage bench-ui test-ui screenshot chromium npm paper schema schema-check filter filter-check build criu programs rust-tests compilers runtimes databases browser docker-layer node \
	docker-cli seaweedfs harnesses languages verl kernel image oci-tools packages rust

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]/ && NF == 2 { printf "make %-19s%s\n", $$1, $$2 }' Makefile

demo: programs ## Start a node and run a small rollout on it
	scripts/as-root scripts/demo run $(HTTP)

demo-ui: programs ## Show the demo's rollouts in the web page; HTTP= gives another address
	scripts/as-root scripts/demo show $(HTTP)

test: test-rust test-e2e ## Run the Rust and Python tests; TESTS= selects among the latter

test-rust: rust image seaweedfs
	cargo test --workspace --config "target.'cfg(unix)'.runner = ['$(CURDIR)/scripts/as-root']"

test-e2e: build compilers runtimes databases oci-tools docker-cli seaweedfs verl
	scripts/as-root scripts/in-own-cgroup pytest tests/e2e sdk/python/tests $(TESTS)

test-shards: build compilers runtimes databases oci-tools docker-cli seaweedfs verl ## Run the container tests on nodes of 64 shards
	DSEC_TEST_SHARDS=64 scripts/as-root scripts/in-own-cgroup pytest tests/e2e $(TESTS)

test-full: TESTS = -m 'not microvm and not fullvm and not cluster'
test-full: CLUSTER_TESTS = -m cluster
test-full: GATEWAY_TESTS =
test-full: INTEGRATION_TESTS =
test-full: UI_TESTS =
test-full: FULLVM_TESTS = -m fullvm
test-full: MICROVM_TESTS = -m microvm
test-full: LAB_TESTS = -m '(lab or (microvm and not slow)) and not fullvm'
test-full: export LAB_TIMEOUT_S = 36000
test-full: browser docker-layer languages node test test-shards test-faults test-campaign test-install test-cluster test-integrations test-ui test-microvm test-fullvm test-upgrade test-lab test-lab-host ## Run every test, the slow ones too
	DSEC_TEST_SLOWDOWN=20 LAB_CPUS=2 tests/lab/run tests/lab/with-idle-guests pytest tests/e2e/test_microvm.py -m two_threads

test-faults: build ## Run the state machine through 10,000 seeds of crashes, torn journals and lost clients
	$(DSEC_BIN) sim faults

test-campaign: build image ## Run 108 episodes through real faults, and check that no reward is wrong
	@benches/run campaign --episodes 108 --without-docker

record-probes: build compilers runtimes ## Run the probes of a container's inside in a real Docker, and rewrite their values
	@benches/run probes

test-install: rust .venv/.tools image ## Install the last commit elsewhere, and run an example
	tests/install/run

test-cluster test-ui test-upgrade: export PATH := $(CURDIR)/.cache/etcd/usr/bin:$(CURDIR)/.cache/kubernetes/bin:$(PATH)
test-cluster: build compilers runtimes databases oci-tools verl ## Test clusters, and then other tests through a gateway; GATEWAY_TESTS= selects
	@scripts/apt-install systemd
	@command -v etcd >/dev/null || scripts/apt-unpack .cache/etcd etcd-server
	@command -v kube-apiserver >/dev/null || ! command -v micromamba >/dev/null || micromamba create --yes --quiet \
		--prefix $(CURDIR)/.cache/kubernetes --override-channels --channel conda-forge kubernetes-server=1.34
	scripts/as-root scripts/in-own-cgroup pytest tests/e2e $(CLUSTER_TESTS)
	DSEC_TEST_GATEWAY=1 scripts/as-root scripts/in-own-cgroup pytest tests/e2e \
		-m 'not microvm and not fullvm and not cluster' $(GATEWAY_TESTS)

test-integrations: build databases harnesses docker-cli ## Test with the real Inspect AI, Harbor, mini-swe-agent and Ray
	@scripts/apt-install iproute2
	scripts/as-root scripts/in-own-cgroup .cache/integrations/venv/bin/pytest tests/integrations $(INTEGRATION_TESTS)

test-ui: build image chromium ## Test the web page in Chromium, on a node and a gateway; UI_TESTS= selects
	@scripts/apt-install iproute2 ovmf qemu-system-x86
	@command -v etcd >/dev/null || scripts/apt-unpack .cache/etcd etcd-server
	scripts/as-root scripts/in-own-cgroup pytest tests/ui $(UI_TESTS)

test-microvm: build compilers oci-tools kernel ## Test microVMs, emulated if KVM does not work; MICROVM_TESTS= selects
	@scripts/apt-install e2fsprogs qemu-system-x86
	DSEC_TEST_SLOWDOWN=5 scripts/as-root scripts/in-own-cgroup pytest tests/e2e $(MICROVM_TESTS)

test-fullvm: build image ## Test full VMs, emulated if KVM does not work; FULLVM_TESTS= selects
	@scripts/apt-install iproute2 ovmf qemu-system-x86
	@$(if $(findstring fullvm_ci,$(FULLVM_TESTS)),,scripts/debian-disk)
	DSEC_TEST_SLOWDOWN=5 scripts/as-root scripts/in-own-cgroup pytest tests/e2e $(FULLVM_TESTS)

test-upgrade: build image kernel harnesses ## Test an upgrade from the latest release; DSEC_TEST_RELEASE= names a built checkout of it
	@scripts/apt-install e2fsprogs iproute2 qemu-system-x86
	@command -v etcd >/dev/null || scripts/apt-unpack .cache/etcd etcd-server
	DSEC_TEST_SLOWDOWN=5 tests/upgrade/run

# Collecting compiles the tests, which is better done where the processor is not emulated.
test-lab: build compilers runtimes oci-tools kernel ## Test in a VM with cgroup v2, AppArmor and KVM; LAB_TESTS= selects
	@scripts/apt-install apparmor
	@pytest tests/e2e --collect-only >/dev/null
	DSEC_TEST_SLOWDOWN=20 tests/lab/run pytest tests/e2e $(LAB_TESTS)

test-lab-host: build kernel ## Test core scheduling, and a node under systemd, in that VM
	DSEC_TEST_SLOWDOWN=20 LAB_CPUS=2 LAB_ACCEL=tcg,thread=single \
		tests/lab/run pytest tests/e2e/test_cpu_classes.py -m two_threads
	tests/lab/run tests/lab/under-systemd tests/lab/from-a-login-shell tests/lab/as-a-service

fuzz: rust ## Fuzz the decoders of untrusted bytes, for ten minutes each
	tests/fuzz/run 600

bench-storage: build image seaweedfs ## Measure how images are imported, fetched and packed
	@benches/run storage $(BENCH)

bench-work: build compilers ## Measure everyday work inside a sandbox, beside Docker and gVisor
	@benches/run work $(BENCH)

bench-stages: build image ## Measure the serial work of the cache and of the scratch disk, and derive their ceilings
	@benches/run stages $(BENCH)

bench-disk: rust ## Measure cached reads through a chain of disk layers
	cargo run --release -p dsec --example disk_chain

bench-engine: build image ## Measure the engine's own share of a call, on the stand-in backend
	cargo build --release -p dsec --example engine
	scripts/as-root scripts/with-node target/release/examples/engine

bench-scaling: build image ## Measure the stages that all of a node's work passes through, and derive their ceilings
	cargo build --release -p dsec --example scaling
	DSEC_NODE_SHARDS=64 scripts/as-root scripts/with-node target/release/examples/scaling

bench-gateway: build image ## Measure how fast a gateway places and routes, and what it adds to a command
	cargo build --release -p dsec --example gateway
	scripts/as-root scripts/with-node target/release/examples/gateway

bench-search: build image ## Measure searches among 100,000 ended sandboxes
	cargo build --release -p dsec --example search
	scripts/as-root scripts/in-own-cgroup target/release/examples/search

bench-ui: build image chromium ## Measure what an open web page costs a busy node
	@benches/run ui $(BENCH)

screenshot: build image chromium ## Take the README's picture of the web page anew
	DSEC_NODE_HTTP=$(HTTP) scripts/as-root scripts/with-node python -m scripts.screenshot http://$(HTTP) docs/web-page.png

bench-prediction: build image ## Calibrate the simulator on a real node, and measure its error on other workloads
	DSEC_NODE_CONFIG=benches/scenarios/node.conf scripts/as-root scripts/with-node python3 benches/prediction.py

paper: build ## Simulate the report's cluster, and rewrite the simulated figures of docs/paper.md
	python -m benches.paper

bench-campaign: build image ## Run 2,000 episodes through real faults, and Docker through the same overload
	@benches/run campaign $(BENCH)

bench-groups: build image docker-cli ## Measure how soon a Compose file's services are up, beside Docker Compose
	@benches/run groups $(BENCH)

bench-checkpoints: build databases ## Measure checkpoints and rollbacks, beside `docker commit` and bare CRIU
	@benches/run checkpoints $(BENCH)

bench-docker-api: build image ## Measure `dsec docker` beside Docker, through docker-py
	@benches/run docker-api $(BENCH)

bench-density: build image ## Measure a crowded node, pauses and CPU classes
	@benches/run density $(BENCH)

bench-microvm: build image kernel ## Measure microVMs' memory, start, pause and fork; in the lab if KVM does not work
	@benches/run microvm $(BENCH)

bench: build image ## Measure dsec beside its peers, and rewrite docs/benchmarks.md; try BENCH=--help
	cargo build --release -p dsec --example floor
	@benches/run $(BENCH)

lint: rust .venv/.tools .venv/.libdsec frontends/web/node_modules/.installed ## Check format, lints and types
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings
	ruff check
	ruff format --check
	mypy
	npm --prefix frontends/web run --silent lint
	pytest --quiet scripts/import_circles && python -m scripts.import_circles

schema: rust $(OUR_FLATC) ## Regenerate the Rust code of the wire schema
	FLATC=$(FLATC) scripts/generate-schema

schema-check: rust $(OUR_FLATC) ## Check that the generated code matches the schema
	FLATC=$(FLATC) scripts/generate-schema --check

filter: ## Recompile the eBPF programs of the egress filter
	scripts/compile-filter

filter-check: ## Check that the committed programs match their source
	scripts/compile-filter --check

build: rust npm .venv/.tools .venv/.libdsec ## Build target/release/dsec and CRIU, and install libdsec into .venv
	cargo build --release -p dsec
	@$(MAKE) --no-print-directory criu || echo 'Without CRIU, a checkpoint of a container can have no processes.'

# A node looks for it beside its own program.
criu: ## Build target/release/criu, which saves a container's processes
	@$(if $(DSEC_CRIU),,scripts/install-criu .cache/criu && install -CD .cache/criu target/release/criu)

# All that the demo needs. The image is made meanwhile, since that takes one core and the network.
# Any password is asked for first, where the prompt can be seen.
programs: rust npm .venv/.libdsec
	@scripts/as-root true
	scripts/debian-image & cargo build --release -p dsec && wait $$!

rust-tests: rust
	cargo test --workspace --no-run

kernel: ## Build .cache/kernel/vmlinux, for microVMs and the lab; the first time takes ten minutes
	@vmm/kernel/build .cache/kernel

image:
	@scripts/debian-image

harnesses: .venv/.libdsec
	@tests/integrations/install

compilers: image
	@scripts/package-layer compilers g++ gcc libc6-dev nodejs

runtimes: image
	@scripts/package-layer runtimes default-jre-headless golang-go

languages: image
	@scripts/package-layer languages default-jdk-headless golang-go iverilog lua5.4 php-cli python3-pytest r-base-core racket ruby rustc scala

# The tests use only its code reward, which needs none of its dependencies.
verl: .venv/.tools
	@test -d .cache/verl || pip install --quiet --no-deps --target .cache/verl verl==0.9.1

docker-layer: image
	@scripts/package-layer docker busybox-static docker.io docker-compose iptables

databases: image
	@scripts/package-layer databases postgresql redis-server

node:
	@scripts/node-layer

browser: image
	@scripts/package-layer browser chromium

# Debian's are too old. Without micromamba, the tests take the host's, or say that they are skipped.
docker-cli:
	@test -d .cache/docker-cli || ! command -v micromamba >/dev/null || micromamba create --yes --quiet \
		--prefix $(CURDIR)/.cache/docker-cli --override-channels --channel conda-forge docker-cli=29 docker-compose=5

# Debian has none. Without micromamba, the same holds.
seaweedfs:
	@command -v weed >/dev/null || ! command -v micromamba >/dev/null || micromamba create --yes --quiet \
		--prefix $(CURDIR)/.cache/seaweedfs --override-channels --channel conda-forge seaweedfs=4

# The registry is only unpacked: installing it would start a service.
oci-tools:
	@scripts/apt-install iproute2 openssl qemu-utils skopeo umoci
	@command -v docker-registry >/dev/null || scripts/apt-unpack .cache/registry docker-registry

packages:
	@scripts/apt-install btrfs-progs build-essential ca-certificates curl erofs-utils git python3-dev python3-venv

# The build bundles the web page with it.
npm:
	@command -v npm >/dev/null || scripts/apt-install nodejs npm

chromium:
	@test -n "$$DSEC_CHROMIUM" || command -v chromium >/dev/null || scripts/apt-install chromium fonts-dejavu-core

rust: packages
	@scripts/install-rust

# Dependency groups need a newer pip than most distributions have.
.venv/.tools: pyproject.toml | packages
	test -x .venv/bin/pip || python3 -m venv .venv
	.venv/bin/pip install --quiet --disable-pip-version-check 'pip>=25.1'
	.venv/bin/pip install --quiet --disable-pip-version-check --group dev
	.venv/bin/pip install --quiet --disable-pip-version-check --no-deps --group data
	@touch $@

frontends/web/node_modules/.installed: frontends/web/package-lock.json | npm
	npm --prefix frontends/web ci --silent
	@touch $@

# The demo needs only this of the tools.
.venv/bin/maturin: | packages
	test -x .venv/bin/pip || python3 -m venv .venv
	.venv/bin/pip install --quiet --disable-pip-version-check $$(grep -oE '(maturin|h11)==[0-9.]+' pyproject.toml)

LIBDSEC_SOURCES := $(shell find sdk proto engine/archive \
	\( -name tests -o -name target -o -name __pycache__ -o -name '.*' -o -name '*.so' \) -prune \
	-o -type f -print)

# By path: the name libdsec on the package index is not ours.
.venv/.libdsec: $(LIBDSEC_SOURCES) | rust .venv/bin/maturin
	.venv/bin/pip install --disable-pip-version-check --no-build-isolation ./sdk/python
	@touch $@

.cache/flatc/bin/flatc: scripts/install-flatc
	scripts/install-flatc $(CURDIR)/.cache/flatc
	@touch $@
