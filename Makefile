# See docs/development.md.

LAB := tests/lab/lab
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
# One selection for every build of a profile: another would change the crates' features, and compile them again.
EVERYTHING := --locked --workspace
DEV := KEELSON_BINARY=$(TARGET)/debug/keelson
RELEASE := KEELSON_BINARY=$(TARGET)/release/keelson
TOOLS := KEELSON_TOOLS="$$($(LAB) tools)" PATH="$$($(LAB) tools):$$PATH"
TEST_LAB := KEELSON_LAB=$(or $(KEELSON_LAB),keelson-test)
MINISIGN_KEY ?= $(HOME)/.minisign/minisign.key

.PHONY: demo test test-full image release bench lint packages dev optimized signing-key other-builds
.NOTPARALLEL:

demo: dev
	$(DEV) $(LAB) prepare
	$(LAB) demo

# ONLY=word runs the tests with that word in their names.
test: dev
	$(LAB) packages openssh-server
	$(DEV) $(TEST_LAB) $(LAB) prepare
	$(DEV) $(TOOLS) cargo test $(EVERYTHING) --no-fail-fast -- $(ONLY)

# The long tests are optimised. Otherwise the simulators would take hours.
test-full: test other-builds
	cargo build $(EVERYTHING) --release --bins --tests
	$(RELEASE) $(TEST_LAB) $(LAB) prepare
	$(RELEASE) $(TOOLS) cargo test $(EVERYTHING) --release --no-fail-fast -- --ignored $(ONLY)

other-builds: packages
	$(LAB) release
	$(LAB) installed

# Both take the Dockerfile's build arguments as variables. See docs/reference/releases.md.
image: optimized
	SOURCE=$(or $(SOURCE),packages) images/build keelson $(TARGET)/release/keelson
	docker tag keelson keelson:$(VERSION)
	mkdir -p dist
	docker save -o dist/keelson.tar keelson:latest keelson:$(VERSION)
	cd dist && sha256sum keelson.tar >keelson.tar.sha256

# No cache, so that it has today's packages.
release: signing-key optimized
	images/build keelson $(TARGET)/release/keelson --no-cache
	images/release keelson $(TARGET)/release/keelson "$(MINISIGN_KEY)" dist

signing-key:
	@command -v minisign >/dev/null || { echo "A release is signed with minisign, which is not installed." >&2; exit 2; }
	@test -f "$(MINISIGN_KEY)" || { echo "$(MINISIGN_KEY) is not there. Make it with 'minisign -G', or give MINISIGN_KEY=FILE." >&2; exit 2; }

# ONLY=topic runs one topic.
bench: packages optimized
	$(RELEASE) $(TEST_LAB) $(LAB) prepare
	$(RELEASE) $(TOOLS) $(TARGET)/release/bench $(ONLY)

lint:
	$(LAB) packages shellcheck
	cargo fmt --check
	cargo clippy $(EVERYTHING) --all-targets -- -D warnings
	git grep -lE '^#!.*[/ ](ba)?sh$$|^# shellcheck shell=' -- .ci bootstrap images tests/lab | xargs shellcheck -x
	"$$($(LAB) tools)/actionlint"
	"$$($(LAB) tools)/cargo-deny" --locked check licenses sources

packages:
	$(LAB) packages

dev: packages
	cargo build $(EVERYTHING) --bins --tests

optimized:
	cargo build $(EVERYTHING) --release
