"""Compares the demo's throughput with and without a JSON schema, with and without drafts.

Run `python benchmarks/structured.py`. The settings take turns, and each one's best round counts.
"""

import json
import time
from dataclasses import replace

from mtp_jax import LLM, SamplingParams, StructuredOutputsParams
from mtp_jax.llm import engine_of

SCHEMA = {
    "type": "object",
    "properties": {
        "function_name": {"type": "string", "maxLength": 40},
        "category": {"enum": ["input_output", "parsing", "networking", "other"]},
        "description": {"type": "string", "maxLength": 200},
        "is_deprecated": {"type": "boolean"},
        "argument_count": {"type": "integer", "minimum": 0, "maximum": 20},
    },
    "required": ["function_name", "category", "description", "is_deprecated", "argument_count"],
    "additionalProperties": False,
}
VERBS = ["Close", "Open", "Read", "Write", "Parse", "Return", "Remove", "Copy"]
THINGS = [
    "the file.",
    "a socket.",
    "the header.",
    "the next line.",
    "a list of names.",
    "the path.",
]
KS = 0, 2, 4
ROUNDS = 3


def tokens_per_second(llm: LLM, chats: list, params: list[SamplingParams]) -> tuple[float, float]:
    """Also return the tokens that a sequence gains in a step."""
    llm.reset_prefix_cache()
    before = llm.stats()
    began = time.perf_counter()
    llm.chat(chats, params, use_tqdm=False)
    seconds = time.perf_counter() - began
    after = llm.stats()
    accepted = sum(after.accepted_by_position) - sum(before.accepted_by_position)
    per_step = 1 + accepted / max(after.drafts - before.drafts, 1)
    return (after.generated_tokens - before.generated_tokens) / seconds, per_step


def compare(llm: LLM, slots: int, *, compact: bool) -> None:
    """Each free answer is made as long as its constrained twin, so that prefill weighs the same."""
    chats = [[{"role": "user", "content": f"{verb} {thing}"}] for verb in VERBS for thing in THINGS]
    chats = chats[: 12 if slots == 1 else None]
    usual = llm.get_default_sampling_params(max_tokens=256)
    schema = StructuredOutputsParams(json=SCHEMA, disable_any_whitespace=compact)
    constrained = [
        replace(usual, seed=seed, structured_outputs=schema) for seed in range(len(chats))
    ]
    answers = [result.outputs[0] for result in llm.chat(chats, constrained, use_tqdm=False)]
    assert all(json.loads(out.text) for out in answers if out.finish_reason == "stop")
    free = [
        replace(usual, seed=out.seed, min_tokens=len(out.token_ids), max_tokens=len(out.token_ids))
        for out in answers
    ]
    settings = {"free": free, "schema": constrained}
    best: dict[tuple[int, str], tuple[float, float]] = {}
    for _ in range(1 + ROUNDS):
        for k in KS:
            for name, params in settings.items():
                with engine_of(llm).overriding(k=k):
                    measured = tokens_per_second(llm, chats, params)
                best[k, name] = max(best.get((k, name), measured), measured)
    for k in KS:
        plain, plain_step = best[k, "free"]
        masked, masked_step = best[k, "schema"]
        print(
            f"| {slots} | {'none' if compact else 'free'} | {k} | {plain:,.0f} ({plain_step:.2f}) "
            f"| {masked:,.0f} ({masked_step:.2f}) "
            f"| {masked / plain:.2f} | {masked / best[0, 'schema'][0]:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    print("| Sequences | Whitespace | k | Free | With the schema | Schema / free | Drafts / none |")
    for count in (1, 16):
        engine = LLM(max_num_seqs=count, max_model_len=512)
        compare(engine, count, compact=False)
        compare(engine, count, compact=True)
