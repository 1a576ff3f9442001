"""How `mtp-jax batch` grows with its file, and how it keeps up with `llm.generate`."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from tiny import CONFIGS, write_checkpoint

from mtp_jax import LLM, SamplingParams
from mtp_jax.batch.job import Job
from mtp_jax.batch.run import run_batch
from mtp_jax.cli.data_flags import data_file

SHORT = 4
ROWS = 600
ROUNDS = 5
SMALL = {"hidden_size": 32, "intermediate_size": 32, "linear_num_value_heads": 2}
SMALL |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 8}
# A child's own count of its peak would start from this process's size.
MEASURED = """import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
from mtp_jax.cli.main import main
main()"""


def write_rows(file: Path, lengths: list[int]) -> list[str]:
    prompts = [f"def read_{at}(self):" for at in range(len(lengths))]
    with file.open("w") as stream:
        for at, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
            print(json.dumps({"prompt": prompt, "max_tokens": length, "seed": at}), file=stream)
    return prompts


def growth(work: Path) -> None:
    """On a tiny random model, beside which anything that grew would show most."""
    model = write_checkpoint(work / "model", CONFIGS["qwen3_5"]["text_config"] | SMALL)
    figures = []
    for rows in (1_000, 10_000, 100_000):  # The first fills the cache of compiled programs.
        write_rows(work / "in", [SHORT] * rows)
        command = [sys.executable, "-c", MEASURED, "batch", work / "in", "-o", work / str(rows)]
        start = time.perf_counter()
        flags = "--model", model, "--max-model-len", "64", "--num-speculative-tokens", "0"
        peak = subprocess.check_output([*command, *flags])
        figures.append((time.perf_counter() - start, int(peak) / 1024))
        print(f"{rows:,} rows: {figures[-1][0]:.1f} s, {figures[-1][1]:.0f} MiB at the peak")
    (seconds, memory), (more_seconds, more_memory) = figures[1:]
    print(f"time {more_seconds / seconds:.2f}x, memory {more_memory / memory:.3f}x", flush=True)


@contextmanager
def timed(llm: LLM, figures: list[tuple[float, float, int]]) -> Iterator[None]:
    """Adds the seconds, the share of them outside the engine's steps, and the count of steps."""
    step = llm._engine.step
    inside = []

    def timed_step() -> object:
        start = time.perf_counter()
        advanced = step()
        inside.append(time.perf_counter() - start)
        return advanced

    with mock.patch.object(llm._engine, "step", timed_step):
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
    figures.append((seconds, 1 - sum(inside) / seconds, len(inside)))


def throughput(work: Path, llm: LLM, name: str, lengths: list[int]) -> None:
    """On one engine, in turns. The batch's time includes its reading, hashing and saving."""
    prompts = write_rows(work / "in", lengths)
    plain = []
    batched = []
    params = [
        SamplingParams(max_tokens=x, seed=at, ignore_eos=True) for at, x in enumerate(lengths)
    ]
    job = Job(sampling={"ignore_eos": True, "temperature": 1, "top_k": 0, "top_p": 1})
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
    ratios = [ours[0] / theirs[0] for ours, theirs in zip(plain, batched, strict=True)]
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
