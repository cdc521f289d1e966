#!/bin/sh
# Usage: fuzz.sh FOLDER SECONDS TARGET...
# Runs each target under libFuzzer. FOLDER keeps the build, the corpora, the logs and any finding.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
folder=$1 seconds=$2
shift 2

# Stable Rust has the coverage pass. Naming the target keeps it out of build scripts.
triple=x86_64-unknown-linux-gnu
RUSTFLAGS="-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
-Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
-Cllvm-args=-sanitizer-coverage-trace-compares" \
    "$root/scripts/cargo.sh" build --locked -p bellows-fuzz --features engine \
    --target "$triple" --target-dir "$folder"

for target; do
    mkdir -p "$folder/corpus/$target"
    log=$folder/$target.log
    if ! BELLOWS_FUZZ_TARGET=$target "$folder/$triple/debug/bellows-fuzz" \
        -max_total_time="$seconds" -timeout=30 -dict="$root/fuzz/words.dict" \
        -artifact_prefix="$folder/$target-" "$folder/corpus/$target" >"$log" 2>&1; then
        tail -n 30 "$log" >&2
        exit 1
    fi
    echo "$target: $(tail -n 1 "$log")"
done
