"""How `verify` judges a live server that is believed to be correct.

    python benchmarks/live_verdicts.py URL MODEL [SEED] [OPTION=VALUE ...]

It judges 24 files of 1 to 8 outputs, which four clients collect: eight greedy, eight sampled with
no filter and eight with top-k and top-p. Every third file has no log-probabilities. An option is an
argument of `verify`, such as engine_dtype=float32. It needs the `test` extra.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from checkpoints.demo.corpus import conversations
from mtp_jax.oracle.inputs.outputs import Output
from mtp_jax.oracle.sweep.client import run_trial
from mtp_jax.oracle.sweep.conditions import Condition, Probe
from mtp_jax.oracle.sweep.plan import NEUTRAL
from mtp_jax.oracle.verify import Oracle
from mtp_jax.utils.endpoint import connect

FILE_SIZES = 1, 1, 1, 1, 2, 2, 4, 8
SAMPLERS = {}, {"temperature": 1}, {"temperature": 0.7, "top_k": 20, "top_p": 0.95}
TOKENS = 64
CLIENTS = 4


def files(url: str, oracle: Oracle, seed: int) -> Iterator[list[Output]]:
    endpoint = connect(url, None, None, 600)
    reader = oracle.reader
    questions = [question for question, _ in conversations(held_out=True)]
    rng = np.random.default_rng(seed)
    for number, sampler in enumerate(SAMPLERS):
        chats = map(reader.messages_for, map(str, rng.choice(questions, sum(FILE_SIZES))))
        probes = [Probe(reader.prompt({"messages": x}), TOKENS, ignore_eos=True) for x in chats]
        # The requests' seeds follow from the condition's name.
        condition = Condition(f"{seed}.{number}", probes, CLIENTS)
        trial = run_trial(endpoint, condition, NEUTRAL | sampler, logprobs=True)
        rows = iter(trial.rows)
        for index, size in enumerate(FILE_SIZES):
            outputs, errors = reader.outputs(("", row) for row in islice(rows, size))
            if errors:
                print(errors[0])
            if (number + index) % 3 == 2:
                outputs = [replace(output, logprobs=None) for output in outputs]
            if outputs:
                yield outputs


def main(url: str, model: str, seed: str = "7", *settings: str) -> None:
    options = {"model": model} | dict(setting.split("=") for setting in settings)
    dtype = options.pop("engine_dtype", "auto")
    oracle = Oracle(options, dtype, {})
    verdicts: Counter[str] = Counter()
    replayed, used = [], []
    for outputs in files(url, oracle, int(seed)):
        judgement = oracle.judge(outputs)
        verdicts[str(judgement.verdict)] += 1
        for result in judgement.results:
            replayed += [] if result.output.greedy else [result.output.is_determined]
            if result.scored and result.tolerance:
                used.append((result.scored.margin / result.tolerance.hard).max())
    print(
        f"{dict(verdicts)}. The seeds of {sum(replayed)} of {len(replayed)} sampled outputs were "
        f"replayed. The closest token used {max(used):.0%} of its tolerance."
    )


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
