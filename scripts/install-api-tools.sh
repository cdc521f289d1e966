#!/bin/sh
# Puts schemathesis and promtool in the folder $1, unless they are there.
set -eu
tools=$1
schemathesis=4.1.4
mkdir -p "$tools"

if ! "$tools/venv/bin/schemathesis" --version 2>/dev/null | grep -qF "$schemathesis"; then
    python3 -m venv --clear "$tools/venv"
    "$tools/venv/bin/pip" install --quiet --disable-pip-version-check "schemathesis==$schemathesis"
fi

# Installing Debian 12's package would start a Prometheus server, so it is only unpacked.
unpack_promtool() {
    package=promtool
    apt-cache show promtool 2>/dev/null | grep -q '^Package:' || package=prometheus
    (cd "$download" && apt-get -q download "$package") || return 1
    dpkg-deb --extract "$download"/*.deb "$download/files"
    mv "$download/files/usr/bin/promtool" "$tools/promtool"
}

if [ ! -x "$tools/promtool" ]; then
    download=$(mktemp -d "$tools/download-XXXXXX")
    trap 'rm -rf "$download"' EXIT
    if ! unpack_promtool; then
        "$(dirname "$0")/as-root.sh" apt-get -q update
        unpack_promtool
    fi
fi
