"""How often `verify` convicts whole files of the demo's outputs, and names the right cause.

    python benchmarks/verdicts.py honest [SEED] [URL OF A LLAMA.CPP SERVER]
    python benchmarks/verdicts.py quantised SEED URL_OF_A_LLAMA_CPP_SERVER
    python benchmarks/verdicts.py faulty [SEED]

It needs the `test` and `transformers` extras.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import Any

import httpx
import numpy as np
from detection import GREEDY, TOP_K, TOP_P, prompts_for

# isort: split
from mtp_jax import LLM, SamplingParams
from mtp_jax.checkpoint.folder import demo_folder
from mtp_jax.llm import engine_of
from mtp_jax.oracle.verdict.decide import Judgement
from mtp_jax.oracle.verify import Oracle
from testkit.faults import DIAGNOSES, corrupted, generated
from testkit.transformers_engine import MISREADINGS, Transformers

Rows = list[dict[str, Any]]
Generate = Callable[[list[list[int]], SamplingParams, int], Rows]
# For each engine and sampler, the outputs in each honest file. Every third has no logprobs.
FILE_SIZES = (1,) * 10 + (2,) * 5 + (4,) * 4 + (16,)
HONEST_TOKENS = 64
FILE = 16
BOTH_FILTERS = replace(TOP_P, top_k=20)


def judged(oracle: Oracle, rows: Rows) -> Judgement:
    outputs, _ = oracle.reader.outputs(("", row) for row in rows)
    return oracle.judge(outputs)


def from_llama_cpp(url: str, prompts: list[list[int]], params: SamplingParams, seed: int) -> Rows:
    """Its own replies, in which min-p is left to the server."""
    names = "max_tokens", "temperature", "top_k", "top_p", "ignore_eos"
    asked = {name: getattr(params, name) for name in names} | {"logprobs": 1}
    bodies = [asked | {"prompt": ids, "seed": seed + at} for at, ids in enumerate(prompts)]
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        replies = [client.post("/v1/completions", json=body) for body in bodies]
    pairs = zip(bodies, replies, strict=True)
    return [{"request": body, "response": reply.json()} for body, reply in pairs]


def honest(llm: LLM, prompts: Iterator[list[int]], seed: int, url: str | None) -> None:
    engines: dict[str, tuple[str, Generate]] = {"mtp-jax": ("bfloat16", partial(generated, llm))}
    for dtype in ("float32", "bfloat16", "fp8"):
        engines[f"transformers {dtype}"] = dtype, Transformers(demo_folder(), dtype).generated
    if url:
        engines["llama.cpp"] = "float32", partial(from_llama_cpp, url)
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


def faulty_files(llm: LLM, prompts: Iterator[list[int]], seed: int) -> Iterator[tuple[str, Rows]]:
    """A misread config affects every output. Another fault strikes all, half or a quarter."""
    seeds = count(seed * 1000, FILE)
    for key in MISREADINGS:
        engine = Transformers(demo_folder(), "bfloat16", misread=key)
        for params in (GREEDY, TOP_K):
            rows = engine.generated(list(islice(prompts, 2 * FILE)), params, next(seeds))
            yield from ((key, rows[start : start + FILE]) for start in (0, FILE))
    for fault in DIAGNOSES:
        for params in (GREEDY, TOP_K):
            for struck in (FILE, FILE // 2, FILE // 4):
                rows = corrupted(llm, fault, list(islice(prompts, struck)), params, next(seeds))
                rows += generated(llm, list(islice(prompts, FILE - struck)), params, next(seeds))
                yield fault, rows


def faulty(llm: LLM, prompts: Iterator[list[int]], seed: int) -> None:
    oracle = Oracle({}, "bfloat16", {})
    table: dict[str, Counter[str]] = defaultdict(Counter)
    totals: Counter[str] = Counter()
    for fault, rows in faulty_files(llm, prompts, seed):
        judgement = judged(oracle, rows)
        totals["files"] += 1
        if judgement.verdict != "corrupted":
            table[fault][f"not convicted ({judgement.verdict})"] += 1
            continue
        first = judgement.diagnosis[0]
        is_right = first.cause == DIAGNOSES.get(fault, fault)
        totals["convicted"] += 1
        totals["right"] += is_right
        totals["confidently wrong"] += not is_right and first.confidence == "likely"
        table[fault][f"{first.cause} ({first.confidence})"] += 1
    for fault, causes in table.items():
        print(f"{fault}: {dict(causes)}")
    print(dict(totals))


def main(kind: str, seed: str = "7", url: str | None = None) -> None:
    llm = LLM(num_speculative_tokens=2, max_model_len=256)
    prompts = prompts_for("demo", llm, np.random.default_rng(int(seed)))
    with engine_of(llm).padded():
        if kind == "honest":
            honest(llm, prompts, int(seed), url)
        elif kind == "quantised" and url:
            generate = partial(from_llama_cpp, url)
            judgements = honest_judgements(Oracle({}, "auto", {}), generate, prompts, int(seed))
            print(dict(Counter(one.verdict for one in judgements)))
        else:
            faulty(llm, prompts, int(seed))


if __name__ == "__main__":
    is_quantised = sys.argv[1:2] == ["quantised"] and len(sys.argv) == 4
    if sys.argv[1:2] not in (["honest"], ["faulty"]) and not is_quantised:
        sys.exit(__doc__)
    main(*sys.argv[1:])
