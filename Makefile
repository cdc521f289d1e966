# Every target first installs whatever it is missing.
CARGO := scripts/cargo.sh
# Paging a guest needs root, so cargo starts programs through sudo. Compiling does not.
AS_ROOT := --config 'target."cfg(all())".runner="scripts/as-root.sh"'
TARGET_DIR = $(shell $(CARGO) metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/')

.PHONY: build demo test lint deps

build: deps
	$(CARGO) build --release --locked -p bellows

demo: deps
	$(CARGO) run $(AS_ROOT) --release --locked -p bellows -- demo

test: deps
	BELLOWS_BIN="$${BELLOWS_BIN:-$(TARGET_DIR)/debug/bellows}" $(CARGO) test $(AS_ROOT) --workspace --locked --no-fail-fast

lint: deps
	$(CARGO) fmt --check
	$(CARGO) clippy --workspace --all-targets --locked -- -D warnings
	find . \( -name target -o -name .git \) -prune -o -type f \( -name '*.sh' -o -path ./.ci/run \) -exec shellcheck {} +

deps:
	@scripts/install-deps.sh
