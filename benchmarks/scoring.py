"""How long the oracle takes to score outputs, as a multiple of a bfloat16 prefill of the same text.

    python benchmarks/scoring.py WORK_FOLDER

The model has Qwen3.5-0.8B's shape and random weights in BF16, and is written to the folder once.
Each figure is the better of two rounds.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from predictable_model import SHAPES, write_checkpoint

from mtp_jax.engine.build import build_scorer
from mtp_jax.engine.options import Options
from mtp_jax.oracle.scoring.rescore import rescore
from mtp_jax.oracle.verify import DEFAULT_OPTIONS, Oracle
from testkit import PUBLISHED

GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.95, "seed": 1}
# The number of outputs, the lengths of a prompt and of an output, and the sampling parameters.
CASES = (1, 960, 64, GREEDY), (2, 64, 192, GREEDY), (2, 64, 192, SAMPLED)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main(work: str) -> None:
    folder = Path(work, "dense")
    if not folder.exists():
        config = json.loads((PUBLISHED / SHAPES["dense"] / "config.json").read_text())
        write_checkpoint(folder, config, common=False)
    options = {"model": folder, "max_model_len": 2048}
    oracle = Oracle(options, "bfloat16", {})
    plain = build_scorer(Options(**DEFAULT_OPTIONS | options | {"dtype": "bfloat16"}))
    draw = partial(np.random.default_rng(0).integers, 10**5)
    for count, prompt, length, sampling in CASES:
        rows = [
            {
                "prompt_token_ids": draw(size=prompt).tolist(),
                "token_ids": draw(size=length).tolist(),
            }
            for _ in range(count)
        ]
        outputs, _ = oracle.reader.outputs(("", row | sampling) for row in rows)

        def prefill(outputs: list = outputs) -> None:
            for group in plain.groups(one.prompt + one.tokens for one in outputs):
                plain.hidden_states(group, [0] * len(group))

        def score(outputs: list = outputs) -> None:
            list(rescore(oracle.scorer(outputs), outputs, oracle.precision))

        ours, base = np.min([(seconds(score), seconds(prefill)) for _ in range(2)], 0)
        print(
            f"{count} x ({prompt} + {length}) tokens at temperature {sampling['temperature']}: "
            f"{ours:.1f} s, which is {ours / base:.1f} times the prefill's {base:.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
