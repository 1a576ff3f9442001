"""Times a decode step after 1K and after 32K tokens, on random weights of Qwen3.5-0.8B's shape.

A step's cost does not depend on what the KV cache holds. So this skips the prefill: it reaches into
the engine, gives a sequence its pages, and sets its length.
"""

import statistics
import time
from collections import defaultdict
from pathlib import Path

import jax

from mtp_jax import LLM, SamplingParams
from mtp_jax.engine.programs import jitted
from mtp_jax.engine.programs.setup import Setup
from mtp_jax.engine.programs.state import State
from mtp_jax.engine.scheduler.sequence import Sequence
from mtp_jax.limits import SCRATCH, pages_for
from mtp_jax.llm import engine_of
from mtp_jax.model.network import Weights
from mtp_jax.sampling.logits import Sampler
from mtp_jax.tools.bench.engine_timer import COMMON_TOKENS

MODEL = Path(__file__).parents[1] / "tests" / "published" / "Qwen3.5-0.8B"
ROUNDS = 9
SLOT = SCRATCH + 1
FIRST_PAGE = SCRATCH + 1


def set_length(setup: Setup, weights: Weights, state: State, length: int) -> tuple[State, None]:
    lengths = jitted.put(state.slots.length, SLOT, length)
    return state.replace(slots=state.slots.replace(length=lengths)), None


def main() -> None:
    llm = LLM(MODEL, load_format="dummy", max_num_seqs=1, max_model_len=33000)
    runner = engine_of(llm)._runner
    params = SamplingParams(temperature=0, logit_bias=dict.fromkeys(range(COMMON_TOKENS), 100.0))
    sampler = Sampler.of(params, 0, [], [], runner.setup.config.vocab_size, False)
    seconds = defaultdict(list)
    for _ in range(ROUNDS):
        for context in (1024, 32768):
            for k in (0, 3):
                pages = range(FIRST_PAGE, FIRST_PAGE + pages_for(context + k + 1))
                sequence = Sequence.placed([0] * context, SLOT, pages)
                runner.start(SLOT, sampler)
                runner.run(set_length, context)
                start = time.perf_counter()
                jax.block_until_ready(runner.decode(runner.decode_batch([sequence], k, {})))
                seconds[context, k].append(time.perf_counter() - start)
    for (context, k), rounds in seconds.items():
        print(f"{context} tokens, k={k}: {1000 * statistics.median(rounds):.0f} ms a step")


if __name__ == "__main__":
    main()
