"""Checks that a user's checkpoint was loaded correctly, and that the promise holds for it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mtp_jax.checkpoint.folder import find_folder, read_config
from mtp_jax.limits import MAX_BLOCK_DRAFTS, pages_for
from mtp_jax.llm import LLM, engine_of
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.tools.doctor import promise
from mtp_jax.tools.doctor.result import Result, failure_from, ok_or_failed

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
# A miswired MTP head has almost no drafts accepted, and a working one has more than half.
_MIN_ACCEPTANCE = 0.3
_MAX_EXPONENT = 700  # `math.exp` overflows a little above this.
_CONTEXT = 1024
_SNAPSHOT_BYTES = 1 << 30


def check_checkpoint(
    make_options: Callable[[], dict[str, Any]], checks: Sequence[str]
) -> Iterator[Result]:
    """Load the checkpoint once, and run each of `checks` on it."""
    options = small_engine(make_options())
    llm = LLM(**options)
    subject = str(options["model"])
    functions = {
        "perplexity": check_perplexity,
        "acceptance": check_acceptance,
        "promise": promise.check_loaded_model,
    }
    for check in checks:
        try:
            yield from functions[check](llm, subject)
        except Exception as error:  # It is reported with its traceback, and the other checks go on.
            yield failure_from(check, subject, error)


def small_engine(given: dict[str, Any]) -> dict[str, Any]:
    """Complete the user's engine options with sizes that need few programs and little memory."""
    folder = find_folder(given["model"], revision=given.get("revision"), weights=False)
    config = read_config(folder, given.get("hf_overrides"))
    defaults = {
        "max_num_seqs": 8,
        "max_num_batched_tokens": 256,
        "max_model_len": min(config.context_length, _CONTEXT),
        "prefix_cache_memory_bytes": _SNAPSHOT_BYTES,
    }
    options = defaults | given
    pages = options["max_num_seqs"] * pages_for(options["max_model_len"] + MAX_BLOCK_DRAFTS)
    return {"num_gpu_blocks_override": pages} | options


def check_perplexity(llm: LLM, subject: str) -> Iterator[Result]:
    """Require a perplexity below the square root of the vocabulary's size, on prose or on code.

    A model whose weights were misread has a perplexity near the size of the vocabulary itself.
    """
    engine = engine_of(llm)
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    perplexities = {}
    for name, text in _PASSAGES.items():
        with engine.padded():
            (result,) = llm.generate(text, params, use_tqdm=False)
        if error := result.outputs[0].error:
            yield Result("perplexity", subject, "FAILED", error)
            return
        pairs = zip(result.prompt_token_ids, result.prompt_logprobs or [], strict=True)
        mean_logprob = np.mean([scores[token].logprob for token, scores in pairs if scores])
        perplexities[name] = math.exp(min(-float(mean_logprob), _MAX_EXPONENT))
    limit = engine.frontend.vocab_size**0.5
    found = " and ".join(f"{value:,.1f} on {name}" for name, value in perplexities.items())
    detail = f"{found}; at least one must be below {limit:.0f}"
    passed = min(perplexities.values()) < limit
    yield ok_or_failed("perplexity", subject, passed, detail, **perplexities)


def check_acceptance(llm: LLM, subject: str) -> Iterator[Result]:
    """Require that greedy decoding accepts the first draft of a step often enough."""
    engine = engine_of(llm)
    if not engine.k:
        detail = "there is no MTP head, or no drafts were asked for"
        yield Result("acceptance", subject, "skipped", detail)
        return
    prompts = []
    for text in _PASSAGES.values():
        prompts += [text[: len(text) * quarters // 4] for quarters in (1, 2, 3)]
    params = SamplingParams(temperature=0, max_tokens=48, ignore_eos=True, trace=True)
    with engine.padded():
        results = llm.generate(prompts, params, use_tqdm=False)
    steps = [step for result in results for step in result.outputs[0].steps or []]
    rate = sum(step.accepted > 0 for step in steps) / max(len(steps), 1)
    detail = (
        f"the first draft was accepted in {rate:.0%} of {len(steps)} steps; "
        f"at least {_MIN_ACCEPTANCE:.0%} is required"
    )
    yield ok_or_failed("acceptance", subject, rate >= _MIN_ACCEPTANCE, detail, first_position=rate)
