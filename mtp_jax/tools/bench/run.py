"""One benchmark run. Trials take turns, so that a drift in the machine's speed meets all alike."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from mtp_jax.drafters.auto import AUTO, Drafts, choices
from mtp_jax.errors import CheckpointError
from mtp_jax.llm import LLM
from mtp_jax.tools.bench.contenders import COMMON_TOKENS, Ours, Timing, Transformers
from mtp_jax.tools.bench.profile import KernelTime
from mtp_jax.utils.progress import progress_bar

if TYPE_CHECKING:
    from mtp_jax.tools.bench.remote import Remote

# Real acceptance needs real text. These suit the demo as well as a published model.
_QUESTIONS = (
    "Return the first line of the file, without its line ending.",
    "Parse a list of command-line options and return them as a dict.",
    "Close the connection and release its resources.",
    "Return a copy of the mapping with the given keys removed.",
    "Read all the data from the socket until it is closed.",
    "Return True if the path names an existing directory.",
    "Format the exception and its traceback as a list of strings.",
    "Add a handler to the list, unless it is already there.",
)
_PROFILED_STEPS = 4


@dataclass(frozen=True)
class Workload:
    prefill_tokens: int
    batch_sizes: Sequence[int]
    drafts: Sequence[Drafts]
    context: int | None  # Random tokens in each decoding prompt; None for short questions.
    steps: int
    repeats: int
    acceptance: float | None  # Simulated; None for the head's own.


@dataclass(frozen=True)
class Row:
    """Speeds are in tokens per second, over the whole batch."""

    work: str
    batch: int
    k: Drafts | None  # None for a server's.
    simulated_acceptance: float | None
    speed: float
    tokens_per_step: float | None
    floor_speed: float | None
    transformers_speed: float | None


@dataclass(frozen=True)
class Profile:
    batch: int
    k: int
    kernels: list[KernelTime]


def run(llm: LLM, peer: Transformers | None, load: Workload, bandwidth: float) -> list[Row]:
    ours = Ours(llm)
    long_prompt, prompts = _prompts(llm, load)
    simulated = load.acceptance is not None  # The answers are then learnt with no drafts.
    batches = [prompts[:batch] for batch in load.batch_sizes]
    ours.compile(load.prefill_tokens, batches, [*load.drafts, *[0] * simulated])

    trials: dict[object, Callable[[], Timing]] = {"prefill": partial(ours.prefill, long_prompt)}
    if peer:
        trials["peer", "prefill"] = partial(peer.prefill, long_prompt)
    for batch in load.batch_sizes:
        for k in load.drafts:
            trials[batch, k] = partial(ours.decode, prompts[:batch], k, load.steps, load.acceptance)
        if peer:
            trials["peer", batch] = partial(peer.decode, prompts[:batch], load.steps)
    timings = _medians(trials, load.repeats)
    footprint = llm._engine.runner.capacity.footprint

    def peer_speed(work: object) -> float | None:
        return timings["peer", work].speed if peer else None

    rows = [Row("prefill", 1, 0, None, timings["prefill"].speed, None, None, peer_speed("prefill"))]
    for batch in load.batch_sizes:
        for k in load.drafts:
            timing = timings[batch, k]
            context = statistics.mean(map(len, prompts[:batch])) + timing.tokens / batch / 2
            moved = None if k == AUTO else load.steps * footprint.step_bytes(batch, int(k), context)
            rows.append(
                Row(
                    work="decode",
                    batch=batch,
                    k=k,
                    simulated_acceptance=load.acceptance if k else None,
                    speed=timing.speed,
                    tokens_per_step=timing.tokens / batch / load.steps,
                    floor_speed=moved and timing.tokens * bandwidth / moved,
                    transformers_speed=peer_speed(batch),
                )
            )
    return rows


def profile(llm: LLM, load: Workload) -> list[Profile]:
    """For each batch size, a decode step with the most drafts that the workload has."""
    ours = Ours(llm)
    _, prompts = _prompts(llm, load)
    k = max(max(choices(drafts)) for drafts in load.drafts)
    return [
        Profile(batch, k, ours.profile(prompts[:batch], k, _PROFILED_STEPS, load.acceptance))
        for batch in load.batch_sizes
    ]


def run_remote(remote: "Remote", load: Workload) -> list[Row]:
    questions = _QUESTIONS * max(load.batch_sizes)
    trials: dict[object, Callable[[], Timing]] = {
        batch: partial(remote.decode, questions[:batch], load.steps) for batch in load.batch_sizes
    }
    timings = _medians({0: partial(remote.prefill, load.prefill_tokens), **trials}, load.repeats)
    works = [("prefill", 0), *(("decode", batch) for batch in load.batch_sizes)]
    return [
        Row(work, batch or 1, None, None, timings[batch].speed, None, None, None)
        for work, batch in works
    ]


def _prompts(llm: LLM, load: Workload) -> tuple[list[int], list[list[int]]]:
    """The one that is prefilled, and enough for the largest batch."""
    frontend = llm._engine.frontend
    rng = np.random.default_rng(0)
    long_prompt = rng.integers(frontend.vocab_size, size=load.prefill_tokens).tolist()
    if load.context or frontend.tokenizer is None:
        shape = max(load.batch_sizes), load.context or 32
        return long_prompt, rng.integers(
            min(frontend.vocab_size, COMMON_TOKENS), size=shape
        ).tolist()
    return long_prompt, [_asked(llm, question) for question in _QUESTIONS] * max(load.batch_sizes)


def _asked(llm: LLM, question: str) -> list[int]:
    try:
        return llm.chat_prompt([{"role": "user", "content": question}])["prompt_token_ids"]
    except CheckpointError:  # A base model may have no chat template.
        return llm._engine.frontend.read_prompt(question, llm.max_model_len)[1]


def _medians(trials: dict[object, Callable[[], Timing]], repeats: int) -> dict[object, Timing]:
    """A first round, which warms the caches, is left out."""
    timings: dict[object, list[Timing]] = {name: [] for name in trials}
    with progress_bar("Timing", (repeats + 1) * len(trials)) as advance:
        for _ in range(repeats + 1):
            for name, trial in trials.items():
                timings[name].append(trial())
                advance(1)
    return {
        name: sorted(rounds[1:], key=lambda one: one.speed)[(repeats - 1) // 2]
        for name, rounds in timings.items()
    }
