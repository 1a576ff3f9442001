#!/bin/sh
# Install, then run the tests. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
EXTRAS=${EXTRAS:-test,transformers}
. scripts/install.sh
exec "$VENV/bin/python" -m pytest --quiet --numprocesses 2 --dist loadgroup "$@"
