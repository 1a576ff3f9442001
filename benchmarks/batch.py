"""Compares the throughput of `mtp-jax batch` with `llm.generate`, and measures how it scales.

Usage: python benchmarks/batch.py [throughput] [growth]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from mtp_jax import LLM, SamplingParams
from mtp_jax.batch.job import Job
from mtp_jax.batch.run import run_batch
from mtp_jax.cli.data_flags import data_file
from mtp_jax.llm import engine_of
from mtp_jax.records.rows import RowOptions
from testkit.tiny import CONFIGS, write_checkpoint

SHORT = 4
ROWS = 600
ROUNDS = 5
SMALL = {"hidden_size": 32, "intermediate_size": 32, "linear_num_value_heads": 2}
SMALL |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 8}
# The child prints its peak memory from /proc, because `ru_maxrss` would start from this process's.
MEASURED = """import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
from mtp_jax.cli.main import main
main()"""


class Measurement(NamedTuple):
    seconds: float
    outside_steps: float  # The fraction of the time that was not spent in the engine's steps.
    steps: int


def write_rows(file: Path, lengths: list[int]) -> list[str]:
    prompts = [f"def read_{at}(self):" for at in range(len(lengths))]
    with file.open("w") as stream:
        for at, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
            print(json.dumps({"prompt": prompt, "max_tokens": length, "seed": at}), file=stream)
    return prompts


def growth(work: Path) -> None:
    """Time files of growing size on a tiny random model, which makes any growth easy to see."""
    model = write_checkpoint(work / "model", CONFIGS["qwen3_5"]["text_config"] | SMALL)
    figures = []
    for rows in (1_000, 10_000, 100_000):  # The first fills the cache of compiled programs.
        write_rows(work / "in", [SHORT] * rows)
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


@contextmanager
def timed(llm: LLM, figures: list[Measurement]) -> Iterator[None]:
    """Measure the enclosed code, and append the result to `figures`."""
    engine = engine_of(llm)
    step = engine.step
    inside = []

    def timed_step() -> object:
        start = time.perf_counter()
        advanced = step()
        inside.append(time.perf_counter() - start)
        return advanced

    with mock.patch.object(engine, "step", timed_step):
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
    figures.append(Measurement(seconds, 1 - sum(inside) / seconds, len(inside)))


def throughput(work: Path, llm: LLM, name: str, lengths: list[int]) -> None:
    """Alternate the two on one engine. The batch's time includes reading, hashing and saving."""
    prompts = write_rows(work / "in", lengths)
    plain: list[Measurement] = []
    batched: list[Measurement] = []
    params = [
        SamplingParams(max_tokens=x, seed=at, ignore_eos=True) for at, x in enumerate(lengths)
    ]
    sampling = {"ignore_eos": True, "temperature": 1, "top_k": 0, "top_p": 1}
    job = Job(options=RowOptions(sampling))
    for _ in range(ROUNDS):
        with timed(llm, plain):
            results = llm.generate(prompts, params, use_tqdm=False)
        with (
            mock.patch("mtp_jax.batch.worker.LLM", return_value=llm),
            timed(llm, batched),
            data_file(work / "in", None, None) as layout,
        ):
            run_batch(layout, work / "out", job)
        written = [json.loads(line)["token_ids"] for line in (work / "out").open()]
        assert written == [result.outputs[0].token_ids for result in results]
        (work / "out").unlink()
    ratios = [direct.seconds / batch.seconds for direct, batch in zip(plain, batched, strict=True)]
    print(f"{name}: {statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})")
    for label, figures in (("generate", plain), ("batch", batched)):
        seconds, outside, steps = map(statistics.median, zip(*figures, strict=True))
        speed = sum(lengths) / seconds
        print(
            f"  {label}: {speed:.0f} tokens/s, {steps} steps, {outside:.1%} outside them",
            flush=True,
        )


def main() -> None:
    parts = sys.argv[1:] or ["throughput", "growth"]
    with tempfile.TemporaryDirectory() as folder:
        if "throughput" in parts:
            llm = LLM(max_model_len=1024, num_speculative_tokens=2)
            llm.warm_up()
            throughput(Path(folder), llm, "short rows", [SHORT] * ROWS)
            mixed = [SHORT * (100 if at % 100 == 0 else 1) for at in range(ROWS)]
            throughput(Path(folder), llm, "1% are 100x longer", mixed)
        if "growth" in parts:
            growth(Path(folder))


if __name__ == "__main__":
    main()
