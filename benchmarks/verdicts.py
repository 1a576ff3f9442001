"""How often `verify` convicts the demo's outputs, and names the right token and cause.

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

from checkpoints.demo.corpus import conversations
from mtp_jax import LLM, SamplingParams, verify
from mtp_jax.checkpoint.folder import demo_folder
from mtp_jax.llm import engine_of
from mtp_jax.oracle.verdict.decide import Judgement
from mtp_jax.oracle.verify import Oracle
from testkit.faults import DIAGNOSES, corrupted, first_change, generated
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


def held_out_prompts(llm: LLM, rng: np.random.Generator) -> Iterator[list[int]]:
    """Yield the ends of conversations that the demo has not seen, each after a question."""
    pairs = conversations(held_out=True)
    while True:
        texts = [text for index in rng.integers(len(pairs), size=6) for text in pairs[index]][:-1]
        turns = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
        yield llm.chat_prompt(turns, limit=10**5)["prompt_token_ids"][-PROMPT:]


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
                rows = corrupted(llm, fault, *work)
                rows += generated(llm, list(islice(prompts, FILE - struck)), params, next(seeds))
                yield fault, rows, generated(llm, *work)


def faulty(llm: LLM, prompts: Iterator[list[int]], seed: int) -> None:
    """Judge each file with its log-probabilities, and by its tokens alone."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for fault, rows, clean_rows in faulty_files(llm, prompts, seed):
        for has_logprobs in (True, False):
            given = rows if has_logprobs else [row | {"logprobs": None} for row in rows]
            report = verify(given, engine_dtype="bfloat16", max_model_len=256)
            evidence = "with log-probabilities" if has_logprobs else "by tokens alone"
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


def main(kind: str, seed: str = "7", url: str | None = None) -> None:
    llm = LLM(num_speculative_tokens=2, max_model_len=256)
    prompts = held_out_prompts(llm, np.random.default_rng(int(seed)))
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
