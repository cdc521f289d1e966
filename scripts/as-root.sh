#!/bin/sh
# Runs a command as root, keeping the settings of Bellows, Cargo and Rust.
set -eu
PATH=$PATH:/usr/sbin:/sbin
[ "$(id -u)" -ne 0 ] || exec "$@"

if ! command -v sudo >/dev/null; then
    echo "error: $1 needs root, and sudo is not installed; run this as root" >&2
    exit 1
fi
kept=$(env | sed -nE 's/^((BELLOWS|CARGO|PROPTEST|RUST)[A-Z0-9_]*|(https?|no)_proxy)=.*/\1/p' | paste -sd, -)
exec sudo ${kept:+"--preserve-env=$kept"} env "PATH=$PATH" "$@"
