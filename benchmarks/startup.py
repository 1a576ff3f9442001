"""Times the demo's first `generate`, and `serve` until it is ready, with empty caches.

Usage: python benchmarks/startup.py

Each command runs with no C++ library and no XLA program in its cache. Python's bytecode is
compiled beforehand, as an installation would have done.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

COMMAND = sys.executable, "-m", "mtp_jax"
IMPORTS = "import mtp_jax.cli.generate, mtp_jax.cli.main, mtp_jax.cli.serve, mtp_serve.server"

Settings = dict[str, str]


def environment(bytecode: str) -> Settings:
    """Variables under which Python finds its bytecode, which is compiled here."""
    settings = dict(os.environ)
    settings.pop("JAX_COMPILATION_CACHE_DIR", None)
    settings.pop("PYTHONDONTWRITEBYTECODE", None)
    settings["PYTHONPYCACHEPREFIX"] = bytecode
    subprocess.run([sys.executable, "-c", IMPORTS], env=settings, check=True)
    return settings


def generate(settings: Settings) -> None:
    command = [*COMMAND, "generate", "Close the connection.", "--seed", "0"]
    finished = subprocess.run(command, env=settings, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)


def serve(settings: Settings) -> None:
    command = [*COMMAND, "serve", "--port", "0"]
    log = ""
    with subprocess.Popen(command, env=settings, stderr=subprocess.PIPE, text=True) as child:
        try:
            for line in child.stderr or ():
                if "Ready at" in line:
                    return
                log += line
            sys.exit(log)
        finally:
            child.kill()


def cold(command: Callable[[Settings], None], settings: Settings) -> tuple[float, float]:
    """The seconds and the CPU-seconds that a command takes with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        cpu_before = children_cpu_seconds()
        start = time.perf_counter()
        command(settings | {"XDG_CACHE_HOME": cache})
        return time.perf_counter() - start, children_cpu_seconds() - cpu_before


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    with tempfile.TemporaryDirectory() as bytecode:
        settings = environment(bytecode)
        for command in (generate, serve):
            seconds, cpu = cold(command, settings)
            print(f"{command.__name__}: {seconds:.1f} s, {cpu:.1f} CPU-seconds", flush=True)


if __name__ == "__main__":
    main()
