# Every target first installs whatever it is missing.
CARGO := scripts/cargo.sh
# Paging a guest needs root, so cargo starts programs through sudo. Compiling does not.
AS_ROOT := --config 'target."cfg(all())".runner="scripts/as-root.sh"'
TARGET_DIR = $(shell $(CARGO) metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/')
# Programs that only checks need, and that are kept out of the system.
TOOLS = $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/bellows-tools
# The released commit, whose VMs and public names the compatibility tests hold this tree to.
RELEASED = 1875d99
COMPAT = $(TARGET_DIR)/compat
# tally ends the run with what was skipped, and fails it if this machine could have run that.
TEST = PATH="$$PATH:$(TOOLS)/bin" BELLOWS_BIN="$${BELLOWS_BIN:-$(TARGET_DIR)/debug/bellows}" \
    BELLOWS_TEST_COMPAT="$(COMPAT)" \
    "$(TARGET_DIR)/debug/tally" $(CARGO) test $(AS_ROOT) --workspace --locked --no-fail-fast

.PHONY: build demo deb test test-full test-compat test-nomad test-package test-deps test-programs
.PHONY: cloud-image released soak fuzz bench check-api lint deps

build: deps
	$(CARGO) build --release --locked -p bellows

demo: deps
	$(CARGO) run $(AS_ROOT) --release --locked -p bellows -- demo

# The agent is static, so that it runs in any guest.
deb: build
	scripts/install-deps.sh dpkg-dev
	RUSTFLAGS=-Ctarget-feature=+crt-static \
	    $(CARGO) build --release --locked -p bellows-guest --target x86_64-unknown-linux-gnu
	scripts/build-deb.sh "$(TARGET_DIR)"

# The quick start's disk.
cloud-image: deps
	scripts/install-deps.sh fdisk mtools qemu-utils
	image=$$($(CARGO) run $(AS_ROOT) --locked -p bellows-images --example cloud-image) && \
	    scripts/as-root.sh install -m644 -o "$$(id -u)" "$$image" "$(TARGET_DIR)/debian.qcow2"

# The image comes first, so that no test's deadline has to allow for a download.
test: test-deps test-programs
	scripts/as-root.sh "$(TARGET_DIR)/debug/examples/build-image"
	$(TEST)

test-nomad: test-programs
	scripts/install-tool.sh "$(TOOLS)" nomad
	$(TEST) --test guests --test cli -- nomad::

test-compat: released test-programs
	BELLOWS_TEST_FULL=1 $(TEST) --test guests --test cli -- compat::

released: deps
	scripts/install-deps.sh git
	scripts/prepare-compat.sh $(RELEASED) "$(COMPAT)"

test-package: deb
	scripts/install-deps.sh git
	scripts/check-package.sh "$$(ls -t "$(TARGET_DIR)"/debian/*.deb | head -n 1)"

test-programs: deps
	$(CARGO) test --workspace --locked --no-run

test-deps: deps
	scripts/install-deps.sh curl libvirt-daemon libvirt-daemon-driver-qemu libvirt-clients
	scripts/install-tool.sh "$(TOOLS)" prometheus
	scripts/install-tool.sh "$(TOOLS)" promtool

test-full: released cloud-image
	scripts/install-deps.sh openssh-client ovmf
	$(CARGO) build --profile full --locked -p bellows --features fail/failpoints
	BELLOWS_BIN="$${BELLOWS_BIN:-$(TARGET_DIR)/full/bellows}" \
	    BELLOWS_TEST_FULL=1 BELLOWS_TEST_KILLS=1000 BELLOWS_TEST_SEEDS=2000 $(MAKE) test

MINUTES = 30
SEED = 1
soak: build
	BELLOWS_BIN="$(TARGET_DIR)/release/bellows" BELLOWS_TEST_TIMEOUT=$$(($(MINUTES) * 60 + 900)) \
	    $(CARGO) run $(AS_ROOT) --locked -p bellows-integration-tests --bin soak -- --minutes $(MINUTES) --seed $(SEED)

# ONLY="store virtio" runs some of the targets.
SECONDS_EACH = 600
fuzz: deps
	scripts/install-deps.sh g++
	scripts/fuzz.sh "$(TARGET_DIR)/fuzz" $(SECONDS_EACH) $(or $(ONLY),agent codecs sizes snapshot store virtio)

# ONLY="faults density" runs some of them.
bench: build
	scripts/install-deps.sh zstd
	BELLOWS_BIN="$(TARGET_DIR)/release/bellows" BELLOWS_TEST_TIMEOUT=1800 \
	    $(CARGO) run $(AS_ROOT) --locked -p bellows-integration-tests --bin bench -- --out "$(TARGET_DIR)/bench" $(ONLY)

check-api: deps
	scripts/install-deps.sh curl python3-venv
	scripts/install-tool.sh "$(TOOLS)" schemathesis
	$(CARGO) build --locked -p bellows
	scripts/as-root.sh scripts/check-api.sh "$(TARGET_DIR)/debug/bellows" "$(TOOLS)/bin/schemathesis"

lint: deps
	$(CARGO) fmt --check
	$(CARGO) clippy --workspace --all-targets --locked -- -D warnings
	scripts/install-tool.sh "$(TOOLS)" cargo-deny
	PATH="$(TOOLS)/bin:$$PATH" $(CARGO) deny --locked check licenses bans
	find . \( -name target -o -name .git \) -prune -o -type f \( -name '*.sh' -o -path ./.ci/run \) -exec shellcheck {} +
	scripts/check-selinux.sh "$(TOOLS)"

deps:
	@scripts/install-deps.sh
