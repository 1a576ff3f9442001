"""Checks of a user's checkpoint: the signs that it was read rightly, and the promise."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mtp_jax.checkpoint.folder import find_folder, read_config
from mtp_jax.limits import MAX_DRAFTS, pages_for
from mtp_jax.llm import LLM
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.tools.doctor import promise
from mtp_jax.tools.doctor.result import Result, crashed, judged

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
_CONTEXT = 1024
_SNAPSHOT_BYTES = 1 << 30


def check_checkpoint(
    make_options: Callable[[], dict[str, Any]], checks: Sequence[str]
) -> Iterator[Result]:
    options = small_engine(make_options())
    llm = LLM(**options)
    run = {"perplexity": perplexity, "acceptance": acceptance, "promise": promise.run_loaded}
    for check in checks:
        try:
            yield from run[check](llm, str(options["model"]))
        except Exception as error:  # It is a finding, and the other checks go on.
            yield crashed(check, str(options["model"]), error)


def small_engine(given: dict[str, Any]) -> dict[str, Any]:
    """Unless they are given, sizes under which few programs are compiled and the pool is small."""
    config = read_config(find_folder(given["model"], weights=False), given.get("hf_overrides"))
    usual = {
        "max_num_seqs": 8,
        "max_num_batched_tokens": 256,
        "max_model_len": min(config.context_length, _CONTEXT),
        "prefix_cache_memory_bytes": _SNAPSHOT_BYTES,
    }
    options = usual | given
    pages = options["max_num_seqs"] * pages_for(options["max_model_len"] + MAX_DRAFTS)
    return {"num_gpu_blocks_override": pages} | options


def perplexity(llm: LLM, subject: str) -> Iterator[Result]:
    """A model read wrongly scores near the vocabulary's size; a sound one, below its root."""
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    found = {}
    for name, text in _PASSAGES.items():
        with llm._engine.runner.padded():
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
