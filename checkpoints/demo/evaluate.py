"""Measure the demo's acceptance on held-out questions: `python checkpoints/demo/evaluate.py`."""

import random
from dataclasses import replace

from corpus import conversations

from mtp_jax import LLM
from mtp_jax.engine.outputs import acceptance_by_position


def main() -> None:
    questions = sorted({question for question, _ in conversations(held_out=True)})
    chats = [[{"role": "user", "content": q}] for q in random.Random(0).sample(questions, 200)]
    llm = LLM(num_speculative_tokens=3)
    defaults = replace(llm.get_default_sampling_params(), max_tokens=256, trace=True)
    for temperature in (0.0, defaults.temperature):
        params = [
            replace(defaults, temperature=temperature, seed=seed) for seed in range(len(chats))
        ]
        answers = [result.outputs[0] for result in llm.chat(chats, params)]
        # An answer that loops until the limit is easy to draft, and would flatter the head.
        ended = [answer for answer in answers if answer.finish_reason == "stop"]
        for name, outputs in (("all", answers), ("ended", ended)):
            rates = " ".join(f"{rate:.2f}" for rate in acceptance_by_position(outputs))
            print(f"temperature {temperature}, {name}: {len(outputs)} answers, acceptance {rates}")


if __name__ == "__main__":
    main()
