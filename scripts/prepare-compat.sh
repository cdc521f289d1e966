#!/bin/sh
# Puts in the folder $2 what the compatibility tests need of the released commit $1 and of this tree:
#   bellows                the released program
#   released/, current/    rustdoc's JSON for each library crate
# The release is built in a folder of its own there, which later runs use again.
set -eu
mkdir -p "$2"
out=$(realpath "$2")
scripts=$(realpath "$(dirname "$0")")
cd "$scripts/.."

if ! commit=$(git rev-parse --quiet --verify "$1^{commit}"); then
    echo "error: this checkout lacks the released commit $1, which the compatibility tests build;" \
        "use a clone with the whole history" >&2
    exit 1
fi
release=$out/$commit
if [ ! -d "$release" ]; then
    rm -rf "$out/draft"
    mkdir "$out/draft"
    git archive --output "$out/draft/source.tar" "$commit"
    tar -xf "$out/draft/source.tar" -C "$out/draft"
    rm "$out/draft/source.tar"
    mv "$out/draft" "$release"
fi

# Describes the libraries of the workspace in the working folder, less the test harnesses.
describe() {
    rm -rf "${out:?}/$1"
    BELLOWS_RUSTDOC_DIR=$out/$1 RUSTDOC=$scripts/rustdoc-json.sh \
        "$scripts/cargo.sh" doc --quiet --locked --no-deps --lib --workspace \
        --exclude bellows-integration-tests --exclude bellows-fuzz
}

(
    cd "$release"
    # In a shared target folder, cargo would take one tree's crates for the other's.
    export CARGO_TARGET_DIR="$release/target" CARGO_INCREMENTAL=0
    "$scripts/cargo.sh" build --locked -p bellows --config profile.dev.debug=false \
        --config profile.dev.opt-level=0 --config 'profile.dev.package."*".opt-level=0'
    ln -sf "$commit/target/debug/bellows" "$out/bellows"
    describe released
)
describe current
