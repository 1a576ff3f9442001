"""Compares the host's time for a token at 100,000 tokens of output with that at 1,000.

Run `python benchmarks/long_answers.py`. The time is the processor time of the thread that takes the
steps. The model is tiny and has no attention, so that its own work does not grow. Two answers run
to the two lengths, and then take turns.
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from tiny import CONFIGS, write_checkpoint

from mtp_jax import LLM, ReplyParser, SamplingParams

CONFIG = CONFIGS["qwen3_next"] | {
    "num_hidden_layers": 1,
    "layer_types": ["linear_attention"],
    "max_position_embeddings": 1 << 17,
}
CASES = {
    "plain text": {"allowed_token_ids": [ord("a")]},
    "never valid UTF-8": {"allowed_token_ids": [0xE8]},
    "the same, with stop strings": {"allowed_token_ids": [0xE8], "stop": ["stop", "\n\n"]},
}
ROUNDS = 20
STEPS = 5


class Answer:
    def __init__(self, folder: Path, params: dict, length: int) -> None:
        config = {"method": "ngram", "num_speculative_tokens": 8, "window": 64}
        self._llm = LLM(folder, max_num_seqs=1, speculative_config=config)
        self._parser = ReplyParser()
        self._llm.add_request("a", "a", SamplingParams(max_tokens=None, **params))
        while length > 0:
            length -= self._step()

    def seconds_per_token(self) -> float:
        began = time.thread_time()
        tokens = sum(self._step() for _ in range(STEPS))
        return (time.thread_time() - began) / tokens

    def _step(self) -> int:
        outputs = [result.outputs[0] for result in self._llm.step(deltas=True)]
        self._parser.feed("".join(out.text for out in outputs))
        return sum(len(out.token_ids) for out in outputs)


if __name__ == "__main__":
    print("| Output | At 1,000 tokens | At 100,000 | Ratio |")
    with tempfile.TemporaryDirectory() as work:
        model = write_checkpoint(Path(work), CONFIG)
        for name, settings in CASES.items():
            answers = [Answer(model, settings, length) for length in (500, 100_000)]
            rounds = [[one.seconds_per_token() for one in answers] for _ in range(ROUNDS)]
            short, long = (sum(times) / ROUNDS for times in zip(*rounds, strict=True))
            print(f"| {name} | {short * 1e6:.0f} µs | {long * 1e6:.0f} µs | {long / short:.2f} |")
