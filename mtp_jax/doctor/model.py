"""Checks of a whole engine: the promise, and the signs that a checkpoint was read rightly."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mtp_jax.doctor.result import Result, judged
from mtp_jax.engine.auto import AUTO, USUAL
from mtp_jax.engine.params import SamplingParams
from mtp_jax.llm import LLM

_PASSAGES = {
    "prose": (
        "The library opens at nine in the morning and closes at six in the evening. On the ground "
        "floor there are newspapers, magazines and books for children. The first floor is quiet, "
        "and many students go there to read or to prepare for their exams. Anyone who lives in the "
        "town can borrow up to ten books at a time, and keep them for three weeks. If a book is "
        "returned late, there is a small fine for each day."
    ),
    "code": (
        "def read_lines(self, filename):\n    if not os.path.exists(filename):\n"
        '        raise ValueError("file does not exist")\n    result = []\n'
        "    with open(filename) as f:\n        for line in f:\n            line = line.strip()\n"
        "            if not line:\n                continue\n            result.append(line)\n"
        "    return result\n"
    ),
}
_LOWEST_ACCEPTANCE = 0.3  # A head that is wired wrongly gets next to none; a sound one, over half.
_LENGTHS = 70, 5, 129, 1, 64, 33, 17, 100


def promise(llm: LLM, subject: str) -> Iterator[Result]:
    """Each request alone with no drafts, then all together with drafts, cold and then warm."""
    engine, rng = llm._engine, np.random.default_rng(0)
    lengths = [min(length, llm.max_model_len // 2) for length in _LENGTHS]
    prompts = [
        {"prompt_token_ids": rng.integers(engine.frontend.vocab_size, size=n).tolist()}
        for n in lengths
    ]
    sampled = SamplingParams(
        max_tokens=24, seed=1, top_k=50, top_p=0.9, logprobs=5, ignore_eos=True
    )
    params = [replace(sampled, temperature=index % 2) for index in range(len(prompts))]
    k, runner = engine.k, engine.runner
    drafts = USUAL if k == AUTO else k

    def outputs(start: int, stop: int) -> list:
        results = llm.generate(prompts[start:stop], params[start:stop], use_tqdm=False)
        return [result.outputs[0] for result in results]

    try:
        engine.k = 0
        alone = [out for at in range(len(prompts)) for out in outputs(at, at + 1)]
        engine.k = drafts
        llm.reset_prefix_cache()
        with runner.padded():  # Spares compiling every size that the batch drains through.
            cold, warm = outputs(0, len(prompts)), outputs(0, len(prompts))
    finally:
        engine.k = k
    if error := next((out.error for out in alone + cold + warm if out.error), None):
        yield judged("promise", subject, False, error)
        return
    same = sum(a == b == c for a, b, c in zip(alone, cold, warm, strict=True))
    detail = (
        f"{same} of {len(alone)} requests bit-identical alone, and batched with {drafts} drafts"
    )
    yield judged("promise", subject, same == len(alone), detail, identical=same)


def perplexity(llm: LLM, subject: str) -> Iterator[Result]:
    """A model read wrongly scores near the vocabulary's size; a sound one, below its root."""
    params, found = SamplingParams(max_tokens=1, prompt_logprobs=0), {}
    for name, text in _PASSAGES.items():
        (result,) = llm.generate(text, params, use_tqdm=False)
        if result.outputs[0].error:
            yield judged("perplexity", subject, False, result.outputs[0].error)
            return
        pairs = zip(result.prompt_token_ids, result.prompt_logprobs or [], strict=True)
        mean = np.mean([scores[token].logprob for token, scores in pairs if scores])
        found[name] = math.exp(min(-float(mean), 700))
    most = llm._engine.frontend.vocab_size**0.5
    detail = ", ".join(f"{value:,.1f} on {name}" for name, value in found.items())
    passed = min(found.values()) < most
    yield judged("perplexity", subject, passed, f"{detail}; one must be below {most:.0f}", **found)


def acceptance(llm: LLM, subject: str) -> Iterator[Result]:
    if not llm._engine.k:
        yield Result(
            "acceptance", subject, "skipped", "there is no MTP head, or no drafts were asked for"
        )
        return
    prompts = [text[: len(text) * n // 4] for text in _PASSAGES.values() for n in (1, 2, 3)]
    params = SamplingParams(temperature=0, max_tokens=48, ignore_eos=True, trace=True)
    with llm._engine.runner.padded():
        results = llm.generate(prompts, params, use_tqdm=False)
    accepted = [step.accepted for result in results for step in result.outputs[0].steps or []]
    first = sum(map(bool, accepted)) / max(len(accepted), 1)
    detail = f"{first:.0%} of {len(accepted)} first drafts; the least is {_LOWEST_ACCEPTANCE:.0%}"
    yield judged("acceptance", subject, first >= _LOWEST_ACCEPTANCE, detail, first_position=first)
