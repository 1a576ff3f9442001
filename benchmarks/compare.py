"""Compares this checkout's speed with another's, on random weights of Qwen3.5-0.8B's shape.

Usage: python benchmarks/compare.py OTHER_CHECKOUT ['{"dtype": "float32"}']  (arguments of `LLM`)

Each checkout runs its own code in a process of its own. The two take turns at every trial, so that
drift in the machine's speed affects both alike.
"""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
MODEL = ROOT / "tests" / "published" / "Qwen3.5-0.8B"
PREFILL_TOKENS = 512
PROMPT_TOKENS = 32
ROUNDS = 15
PREFILL = f"prefill of {PREFILL_TOKENS} tokens"
# From a name to the batch size, the number of drafts and the steps in one trial.
DECODES = {
    "decode, batch 1, k=0": (1, 0, 16),
    "decode, batch 1, k=3": (1, 3, 12),
    "decode, batch 8, k=0": (8, 0, 6),
}
WORKER = "--worker"


def work(checkout: Path, options: dict[str, Any]) -> None:
    """Answer each trial's name on standard input with the seconds that it took."""
    import mtp_jax
    from mtp_jax.tools.bench.engine_timer import COMMON_TOKENS, EngineTimer

    if Path(mtp_jax.__file__).resolve().parents[1] != checkout:
        sys.exit(f"{checkout} is not a checkout of mtp-jax")
    usual = {"model": MODEL, "load_format": "dummy", "max_num_seqs": 8, "max_model_len": 1024}
    timer = EngineTimer(mtp_jax.LLM(**usual | options))
    rng = np.random.default_rng(0)

    def trial(name: str) -> float:
        if name == PREFILL:
            return timer.prefill(rng.integers(COMMON_TOKENS, size=PREFILL_TOKENS).tolist()).seconds
        batch, k, steps = DECODES[name]
        prompts = rng.integers(COMMON_TOKENS, size=(batch, PROMPT_TOKENS)).tolist()
        return timer.decode(prompts, k, steps, acceptance=None).seconds / steps

    for name in (PREFILL, *DECODES):
        trial(name)  # This compiles.
    print("ready", flush=True)
    for line in sys.stdin:
        print(trial(line.strip()), flush=True)


@contextmanager
def worker(script: str, checkout: Path, *arguments: str) -> Iterator[subprocess.Popen]:
    command = [sys.executable, script, WORKER, str(checkout), *arguments]
    settings = os.environ | {"PYTHONPATH": str(checkout)}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=settings, stdin=pipe, stdout=pipe, text=True) as child:
        try:
            yield child
        finally:
            child.terminate()


def answer(child: Any) -> str:
    return child.stdout.readline() or sys.exit("a worker has failed")


def seconds_of(child: Any, name: str) -> float:
    print(name, file=child.stdin, flush=True)
    return float(answer(child))


def compare(other: Path, options: str) -> None:
    with worker(__file__, ROOT, options) as ours, worker(__file__, other, options) as theirs:
        for child in (ours, theirs):
            answer(child)  # Both have finished compiling before either is timed.
        for name in (PREFILL, *DECODES):
            seconds: dict[Any, list[float]] = {ours: [], theirs: []}
            for number in range(ROUNDS):
                for child in (ours, theirs) if number % 2 else (theirs, ours):
                    seconds[child].append(seconds_of(child, name))
            ratios = np.divide(seconds[theirs], seconds[ours])
            print(
                f"{name}: {1000 * statistics.median(seconds[ours]):.0f} ms a step here and "
                f"{1000 * statistics.median(seconds[theirs]):.0f} ms there, "
                f"{np.median(ratios):.2f}x as fast ({ratios.min():.2f} to {ratios.max():.2f})",
                flush=True,
            )


def main() -> None:
    match sys.argv[1:]:
        case [flag, checkout, options] if flag == WORKER:
            work(Path(checkout), json.loads(options))
        case [other]:
            compare(Path(other).resolve(), "{}")
        case [other, options]:
            compare(Path(other).resolve(), options)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
