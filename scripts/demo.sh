#!/bin/sh
# Install, then generate with the demo. Arguments go to `mtp-jax generate`.
set -eu
cd "$(dirname "$0")/.."
. scripts/install.sh
[ $# -gt 0 ] || set -- --seed 1 "Read the file and return its lines."
exec "$VENV/bin/mtp-jax" generate --show-drafts "$@"
