"""Makes writes fail as they would on a full disk."""

import resource
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


WITHOUT_CLOCKS = """
import jax
from mtp_jax.cli.main import main
from mtp_jax.utils import progress

# On a busy machine the command would write progress, and warn that it cannot cache a slow compile.
progress.SECONDS_BETWEEN_LINES = 1e6
jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e6)
main()
"""


def run_with_small_files(*arguments):
    small_files = "sh", "-c", 'ulimit -f 40; exec "$@"', "sh"
    # Under the limit Python would cache truncated bytecode, and break every later import of it.
    command = *small_files, sys.executable, "-B", "-c", WITHOUT_CLOCKS, *map(str, arguments)
    return subprocess.run(command, capture_output=True, text=True)
