"""Times the demo's first `generate`, and `serve` until it is ready, with empty caches.

Usage: python benchmarks/startup.py [OTHER_CHECKOUT [ROUNDS]]

Each command runs with no C++ library and no XLA program in its cache. Python's bytecode is
compiled beforehand, as an installation would have done. The checkouts take turns, so that drift in
the machine's speed affects both alike.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMMAND = sys.executable, "-m", "mtp_jax"
IMPORTS = """
import mtp_jax.cli.generate, mtp_jax.cli.main, mtp_jax.cli.serve, mtp_serve.server
print(mtp_jax.__file__)
"""

Settings = dict[str, str]


def environment(checkout: Path, bytecode: str) -> Settings:
    """Variables under which Python runs this checkout, whose bytecode is compiled here."""
    settings = dict(os.environ)
    settings.pop("JAX_COMPILATION_CACHE_DIR", None)
    settings.pop("PYTHONDONTWRITEBYTECODE", None)
    settings["PYTHONPATH"] = os.pathsep.join([str(checkout), str(checkout / "serve")])
    settings["PYTHONSAFEPATH"] = "1"  # Otherwise the current folder would come first.
    settings["PYTHONPYCACHEPREFIX"] = bytecode
    imported = subprocess.check_output([sys.executable, "-c", IMPORTS], env=settings, text=True)
    if Path(imported.strip()).resolve().parents[1] != checkout:
        sys.exit(f"{checkout} is not a checkout of mtp-jax")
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


def compare(checkouts: list[Path], rounds: int) -> None:
    with tempfile.TemporaryDirectory() as bytecode:
        settings = {checkout: environment(checkout, bytecode) for checkout in checkouts}
        for command in (generate, serve):
            timings: dict[Path, list[float]] = {checkout: [] for checkout in checkouts}
            for number in range(rounds):
                for checkout in reversed(checkouts) if number % 2 else checkouts:
                    seconds, cpu = cold(command, settings[checkout])
                    timings[checkout].append(seconds)
                    figures = f"{seconds:.1f} s, {cpu:.1f} CPU-seconds"
                    print(f"{command.__name__} in {checkout}: {figures}", flush=True)
            ours, *others = map(statistics.median, timings.values())
            for theirs in others:
                print(f"{command.__name__} takes {ours / theirs:.2f}x as long here", flush=True)


def main() -> None:
    match sys.argv[1:]:
        case []:
            compare([ROOT], 1)
        case [other]:
            compare([ROOT, Path(other).resolve()], 1)
        case [other, rounds] if rounds.isdigit() and int(rounds):
            compare([ROOT, Path(other).resolve()], int(rounds))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
