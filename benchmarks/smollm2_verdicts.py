"""How close transformers comes to the tolerances of `verify`, on SmolLM2's published weights.

    python benchmarks/smollm2_verdicts.py QUESTIONS SEED [A KEY TO MISREAD]

QUESTIONS is the output of examples/write_questions.py. It needs the `test` and `transformers`
extras. transformers runs in bfloat16.
"""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
from verdicts import Rows, honest_judgements

from mtp_jax import LLM, SamplingParams
from mtp_jax.checkpoint.folder import find_folder
from mtp_jax.oracle.verify import Oracle
from testkit.transformers_engine import Transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG_EVERY = 26  # One prompt in so many has about 1,500 tokens.
_LONG_QUESTIONS = 60


def prompts_of(file: Path, seed: int) -> Iterator[list[int]]:
    """Whole chats. Those of one length come together, so that transformers can batch them."""
    llm = LLM(MODEL)
    questions = [json.loads(line)["prompt"] for line in file.read_text().splitlines()]
    rng = np.random.default_rng(seed)

    def prompt(count: int) -> list[int]:
        chat = [{"role": "user", "content": "\n".join(rng.choice(questions, count))}]
        return llm.chat_prompt(chat)["prompt_token_ids"]

    while True:
        length = len(prompt(1))
        yield prompt(_LONG_QUESTIONS)
        alike = (one for one in iter(partial(prompt, 1), None) if len(one) == length)
        yield from (next(alike) for _ in range(LONG_EVERY - 1))


def in_batches(
    engine: Transformers, prompts: list[list[int]], params: SamplingParams, seed: int
) -> Rows:
    batches = enumerate(list(batch) for _, batch in groupby(prompts, len))
    rows = [row for at, batch in batches for row in engine.generated(batch, params, 99 * seed + at)]
    return [row | {"id": index} for index, row in enumerate(rows)]


def main(questions: str, seed: str, misread: str | None = None) -> None:
    generate = partial(in_batches, Transformers(find_folder(MODEL), "bfloat16", misread=misread))
    oracle = Oracle({"model": MODEL}, "bfloat16", {})
    verdicts: Counter[str] = Counter()
    margins, tolerances, over_noise = [], [], []
    for judgement in honest_judgements(
        oracle, generate, prompts_of(Path(questions), int(seed)), int(seed)
    ):
        verdicts[judgement.verdict] += 1
        for result in judgement.results:
            if result.scored and result.tolerance:
                margins.append(result.scored.margin)
                tolerances.append(result.tolerance.hard)
                if result.scored.has_logprobs:
                    over_noise.append(result.scored.logprob_fit.margin > result.scored.noise)
    margin, tolerance = np.concatenate(margins), np.concatenate(tolerances)
    print(
        f"{dict(verdicts)}, of {len(margin):,} tokens. The median tolerance is "
        f"{np.median(tolerance):.2g}, the largest margin is {margin.max():.2g}, and the closest "
        f"token uses {(margin / tolerance).max():.0%} of its tolerance. "
        f"{np.concatenate(over_noise).mean():.2%} of the log-probabilities exceed their noise."
    )


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
