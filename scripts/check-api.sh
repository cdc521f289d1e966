#!/bin/sh
# Checks the API against its schema.
# Usage, as root: check-api.sh BELLOWS SCHEMATHESIS
set -eu
bellows=$1 schemathesis=$2
work=$(mktemp -d "${BELLOWS_TEST_DIR:-/var/tmp}/bellows-test-XXXXXX")
daemon=
unset http_proxy HTTP_PROXY all_proxy ALL_PROXY

stop_daemon() {
    [ -z "$daemon" ] || { kill "$daemon" && wait "$daemon"; }
    daemon=
}
trap 'stop_daemon || true; rm -rf "$work"' EXIT
trap 'exit 130' INT TERM

fail() {
    tail -n 20 "$work/log" >&2
    echo "error: $*" >&2
    exit 1
}

# Repeats a command until it succeeds, for up to 30 s.
await() {
    for _ in $(seq 300); do
        "$@" >/dev/null 2>&1 && return
        kill -0 "$daemon" 2>/dev/null || fail "the daemon has ended"
        sleep 0.1
    done
    fail "timed out waiting for: $*"
}

# Generated requests name arbitrary files and taps. This daemon has too little DRAM to admit any
# VM, and runs as nobody in a root that holds only itself: no VMM, no /dev, none of the host's files.
check_schema() {
    root=$work/root
    install -D "$bellows" "$root/bellows"
    ldd "$bellows" | grep -o '/[^ ]*\.so[^ ]*' | while read -r library; do
        install -D "$library" "$root$library"
    done
    # The daemon looks for its own program there, and for the signals that it ignores.
    install -d -m 755 "$root/proc/self"
    ln -s /bellows "$root/proc/self/exe"
    cat /proc/self/status >"$root/proc/self/status"
    chmod 644 "$root/proc/self/status"
    install -d -m 700 -o 65534 -g 65534 "$root/data"
    token=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
    echo "$token" | install -m 600 -o 65534 /dev/stdin "$root/data/token"
    chmod 755 "$root"
    env -i "$(command -v chroot)" --userspec=65534:65534 --groups=65534 "$root" /bellows serve --dram 48M \
        --socket /data/api.sock --state-dir /data/state \
        --listen 127.0.0.1:0 --token-file /data/token >"$work/log" 2>&1 &
    daemon=$!
    await grep -q '127\.0\.0\.1:[1-9]' "$work/log"
    url=http://$(grep -om 1 '127\.0\.0\.1:[1-9][0-9]*' "$work/log")
    curl --silent --show-error --fail --max-time 60 --oauth2-bearer "$token" \
        --output "$work/openapi.json" "$url/openapi.json" || fail "cannot fetch the schema"
    # The event stream has no end to wait for.
    (cd "$work" && "$schemathesis" run openapi.json --url "$url" \
        --header "Authorization: Bearer $token" --checks not_a_server_error \
        --exclude-path /v1/events --max-examples 25 --seed 1) || fail "schemathesis failed"
    stop_daemon
}

check_schema
