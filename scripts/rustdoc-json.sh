#!/bin/sh
# Stands in for rustdoc, and writes JSON to the folder $BELLOWS_RUSTDOC_DIR instead of HTML.
# That format is unstable. Unlocking it for all of cargo would rebuild the crates that probe for it.
set -eu
previous=
for word; do
    shift
    if [ "$previous" = -o ]; then
        set -- "$@" "$BELLOWS_RUSTDOC_DIR"
    else
        set -- "$@" "$word"
    fi
    previous=$word
done
RUSTC_BOOTSTRAP=1 exec rustdoc -Z unstable-options --output-format json --cap-lints allow "$@"
