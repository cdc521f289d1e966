#!/bin/sh
# Runs cargo from a toolchain that is new enough, whatever the user's default is.
set -eu
# shellcheck source=scripts/rust.sh
. "$(dirname "$0")/rust.sh"

if ! dir=$(toolchain_dir); then
    echo "error: found no Rust $rust_version or later with clippy and rustfmt; run 'make deps'" >&2
    exit 1
fi
PATH=$dir:$PATH exec cargo "$@"
