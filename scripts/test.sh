#!/bin/sh
# Install, then run the tests. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
EXTRAS=${EXTRAS:-test,transformers}
. scripts/install.sh
# The tests start many processes, and each would otherwise compile JAX's source again.
unset PYTHONDONTWRITEBYTECODE
exec "$VENV/bin/python" -m pytest --quiet --numprocesses 2 --dist loadgroup "$@"
