# See docs/development.md.

LAB := tests/lab/lab
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
# One selection for every build of a profile: another would change the crates' features, and compile them again.
EVERYTHING := --locked --workspace
DEV := KEELSON_BINARY=$(TARGET)/debug/keelson KEELSON_TOOLS="$$($(LAB) tools)"
RELEASE := KEELSON_BINARY=$(TARGET)/release/keelson

.PHONY: demo test test-full image bench lint packages dev release last-release
.NOTPARALLEL:

demo: dev
	$(DEV) $(LAB) prepare
	$(LAB) demo

# ONLY=word runs the tests with that word in their names.
test test-full: dev
	$(DEV) KEELSON_LAB=$(or $(KEELSON_LAB),keelson-test) $(LAB) prepare
	$(DEV) PATH="$$($(LAB) tools):$$PATH" cargo test $(EVERYTHING) --no-fail-fast -- $(LONG) $(ONLY)
test-full: LONG := --include-ignored
test-full: last-release

last-release: packages
	$(LAB) release

image: release
	$(RELEASE) KEELSON_IMAGE=keelson $(LAB) image
	docker tag keelson keelson:$(VERSION)
	mkdir -p dist
	docker save -o dist/keelson.tar keelson:latest keelson:$(VERSION)
	cd dist && sha256sum keelson.tar >keelson.tar.sha256

# ONLY=topic runs one topic.
bench: release
	$(RELEASE) KEELSON_LAB=$(or $(KEELSON_LAB),keelson-test) $(LAB) prepare
	$(RELEASE) KEELSON_TOOLS="$$($(LAB) tools)" $(TARGET)/release/bench $(ONLY)

lint:
	$(LAB) packages shellcheck
	cargo fmt --check
	cargo clippy $(EVERYTHING) --all-targets -- -D warnings
	git grep -lE '^#!.*[/ ](ba)?sh$$|^# shellcheck shell=' -- .ci images tests/lab | xargs shellcheck -x

packages:
	$(LAB) packages

dev: packages
	cargo build $(EVERYTHING) --bins --tests

release: packages
	cargo build $(EVERYTHING) --release
