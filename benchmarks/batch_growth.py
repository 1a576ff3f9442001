"""Measures how the time and the memory of `mtp-jax batch` grow with its file.

Usage: python benchmarks/batch_growth.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from testkit.tiny import CONFIGS, write_checkpoint

SHORT = 4
SMALL = {"hidden_size": 32, "intermediate_size": 32, "linear_num_value_heads": 2}
SMALL |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 8}
# The child prints its peak memory from /proc, because `ru_maxrss` would start from this process's.
MEASURED = """import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
from mtp_jax.cli.main import main
main()"""


def write_rows(file: Path, count: int) -> None:
    with file.open("w") as stream:
        for at in range(count):
            row = {"prompt": f"def read_{at}(self):", "max_tokens": SHORT, "seed": at}
            print(json.dumps(row), file=stream)


def growth(work: Path) -> None:
    """Time files of growing size on a tiny random model, which makes any growth easy to see."""
    model = write_checkpoint(work / "model", CONFIGS["qwen3_5"]["text_config"] | SMALL)
    figures = []
    for rows in (1_000, 10_000, 100_000):  # The first fills the cache of compiled programs.
        write_rows(work / "in", rows)
        command = [sys.executable, "-c", MEASURED, "batch", str(work / "in")]
        command += ["-o", str(work / str(rows)), "--model", str(model)]
        command += ["--max-model-len", "64", "--num-speculative-tokens", "0"]
        start = time.perf_counter()
        peak = subprocess.check_output(command)
        seconds = time.perf_counter() - start
        memory = int(peak) / 1024
        figures.append((seconds, memory))
        print(f"{rows:,} rows: {seconds:.1f} s, {memory:.0f} MiB at the peak")
    (seconds, memory), (more_seconds, more_memory) = figures[1:]
    print(f"time {more_seconds / seconds:.2f}x, memory {more_memory / memory:.3f}x", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        growth(Path(folder))
