"""How often `verify` convicts the demo's outputs, and names the right token and cause.

    python benchmarks/verdicts.py honest [SEED]
    python benchmarks/verdicts.py faulty [SEED]

It needs the `test` and `transformers` extras.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np

from checkpoints.demo.corpus import conversations
from mtp_jax import LLM, SamplingParams, verify
from mtp_jax.checkpoint.folder import demo_folder
from mtp_jax.llm import engine_of
from mtp_jax.oracle.verdict.decide import Judgement
from mtp_jax.oracle.verify import Oracle
from testkit.faults import DIAGNOSES, corrupted, first_change, generated, with_seeds
from testkit.judging import without
from testkit.transformers_engine import MISREADINGS, Transformers

Rows = list[dict[str, Any]]
Generate = Callable[[list[list[int]], SamplingParams, int], Rows]
# For each engine and sampler, the outputs in each honest file. Every third has no logprobs.
FILE_SIZES = (1,) * 10 + (2,) * 5 + (4,) * 4 + (16,)
HONEST_TOKENS = 64
FILE = 16
PROMPT = 65  # One block that can come from the prefix cache, and one token more.
GREEDY = SamplingParams(temperature=0, max_tokens=128, ignore_eos=True)
TOP_K = replace(GREEDY, temperature=1, top_k=20)
BOTH_FILTERS = replace(TOP_K, temperature=0.6, top_p=0.95)
NEARBY = 4  # Tokens.
LEFT_OUT = {
    "with log-probabilities": (),
    "by tokens": ("logprobs",),
    "by tokens without seeds": ("logprobs", "seed"),
}


def held_out_prompts(llm: LLM, rng: np.random.Generator) -> Iterator[list[int]]:
    """Yield the ends of conversations that the demo has not seen, each after a question."""
    pairs = conversations(held_out=True)
    while True:
        texts = [text for index in rng.integers(len(pairs), size=6) for text in pairs[index]][:-1]
        turns = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
        yield llm.chat_prompt(turns, limit=10**5)["prompt_token_ids"][-PROMPT:]


def honest(llm: LLM, prompts: Iterator[list[int]], seed: int) -> None:
    def ours(prompts: list[list[int]], params: SamplingParams, seed: int) -> Rows:
        return with_seeds(generated(llm, prompts, params, seed), seed)

    engines: dict[str, tuple[str, Generate]] = {"mtp-jax": ("bfloat16", ours)}
    for dtype in ("float32", "bfloat16", "fp8"):
        engines[f"transformers {dtype}"] = dtype, Transformers(demo_folder(), dtype).generated
    for name, (dtype, generate) in engines.items():
        judgements = honest_judgements(Oracle({}, dtype, {}), generate, prompts, seed)
        print(f"{name}: {dict(Counter(one.verdict for one in judgements))}", flush=True)


def honest_judgements(
    oracle: Oracle, generate: Generate, prompts: Iterator[list[int]], seed: int
) -> Iterator[Judgement]:
    """Judge 60 files of one engine, which are 20 for each sampler."""
    for params in (GREEDY, TOP_K, BOTH_FILTERS):
        short = replace(params, max_tokens=HONEST_TOKENS)
        rows = iter(generate(list(islice(prompts, sum(FILE_SIZES))), short, seed))
        for index, size in enumerate(FILE_SIZES):
            outputs, _ = oracle.reader.outputs(("", row) for row in islice(rows, size))
            if index % 3 == 2:
                outputs = [replace(output, logprobs=None) for output in outputs]
            yield oracle.judge(outputs)


def faulty_files(
    llm: LLM, prompts: Iterator[list[int]], seed: int
) -> Iterator[tuple[str, Rows, Rows]]:
    """Yield each fault, its file, and what the outputs that it struck would have been without it.

    A misread config affects every output. Another fault strikes all, half or a quarter.
    """
    seeds = count(seed * 1000, FILE)
    for key in MISREADINGS:
        engine = Transformers(demo_folder(), "bfloat16", misread=key)
        for params in (GREEDY, TOP_K):
            rows = engine.generated(list(islice(prompts, 2 * FILE)), params, next(seeds))
            yield from ((key, rows[start : start + FILE], []) for start in (0, FILE))
    for fault in DIAGNOSES:
        for params in (GREEDY, TOP_K):
            for struck in (FILE, FILE // 2, FILE // 4):
                work = list(islice(prompts, struck)), params, next(seeds)
                others = list(islice(prompts, FILE - struck)), params, next(seeds)
                rows = with_seeds(corrupted(llm, fault, *work), work[2])
                rows += with_seeds(generated(llm, *others), others[2])
                yield fault, rows, generated(llm, *work)


def faulty(llm: LLM, prompts: Iterator[list[int]], seed: int) -> None:
    """Judge each file with its log-probabilities, and by its tokens with and without seeds."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for fault, rows, clean_rows in faulty_files(llm, prompts, seed):
        for evidence, left_out in LEFT_OUT.items():
            if "seed" in left_out and not (rows[0]["temperature"] and "seed" in rows[0]):
                continue
            has_logprobs = "logprobs" not in left_out
            given = without(rows, *left_out)
            report = verify(given, engine_dtype="bfloat16", max_model_len=256)
            counts[f"files, {evidence}"][report["verdict"]] += 1
            counts[f"{fault}, {evidence}"][outcome(report, DIAGNOSES.get(fault, fault))] += 1
            for row, clean, found in zip(rows, clean_rows, report["sequences"], strict=False):
                if (onset := first_change(row, clean, has_logprobs)) is not None:
                    own = counts[f"outputs at temperature {row['temperature']}, {evidence}"]
                    own["changed"] += 1
                    if found["verdict"] == "corrupted":
                        own["caught"] += 1
                        own["at the token"] += found["first_bad_token"] == onset
                        own["nearby"] += abs(found["first_bad_token"] - onset) <= NEARBY
            spared = report["sequences"][len(clean_rows) :] if clean_rows else []
            counts[f"sound outputs, {evidence}"].update(one["verdict"] for one in spared)
    for name, own in sorted(counts.items()):
        print(f"{name}: {dict(own)}")


def outcome(report: dict[str, Any], cause: str) -> str:
    if report["verdict"] != "corrupted":
        return "not convicted"
    first = report["diagnosis"][0]
    return f"{'right' if first['cause'] == cause else 'wrong'} cause, {first['confidence']}"


def main(kind: str, seed: str = "7") -> None:
    llm = LLM(num_speculative_tokens=2, max_model_len=256)
    prompts = held_out_prompts(llm, np.random.default_rng(int(seed)))
    with engine_of(llm).padded():
        (honest if kind == "honest" else faulty)(llm, prompts, int(seed))


if __name__ == "__main__":
    if sys.argv[1:2] not in (["honest"], ["faulty"]):
        sys.exit(__doc__)
    main(*sys.argv[1:])
