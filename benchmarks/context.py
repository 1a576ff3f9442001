"""A decode step after 32K tokens and after 1K, on random weights of Qwen3.5-0.8B's shape.

The request is told its length and given its pages, with no prefill: their contents cost nothing.
"""

import statistics
import time
from collections import defaultdict
from pathlib import Path

import jax

from mtp_jax import LLM, SamplingParams
from mtp_jax.engine.probe import borrow_seat
from mtp_jax.engine.programs import jitted
from mtp_jax.sampling.logits import Sampler
from mtp_jax.tools.bench.contenders import COMMON_TOKENS

MODEL = Path(__file__).parents[1] / "tests" / "published" / "Qwen3.5-0.8B"
ROUNDS = 9


def main() -> None:
    llm = LLM(MODEL, load_format="dummy", max_num_seqs=1, max_model_len=33000)
    runner = llm._engine.runner
    seconds = defaultdict(list)
    common = SamplingParams(temperature=0, logit_bias=dict.fromkeys(range(COMMON_TOKENS), 100.0))
    greedy = Sampler.of(common, 0, [], [], runner.setup.config.vocab_size, False)
    for _ in range(ROUNDS):
        for context in (1024, 32768):
            for k in (0, 3):
                seat = borrow_seat([0] * context, spare=k + 1)
                runner.start(seat, greedy)
                slots = runner.state.slots
                length = jitted.put(slots.length, seat.slot, context)
                runner.state = runner.state.replace(slots=slots.replace(length=length))
                start = time.perf_counter()
                jax.block_until_ready(runner.decode(runner.decode_batch([seat], k, {})))
                seconds[context, k].append(time.perf_counter() - start)
    for (context, k), rounds in seconds.items():
        print(f"{context} tokens, k={k}: {1000 * statistics.median(rounds):.0f} ms a step")


if __name__ == "__main__":
    main()
