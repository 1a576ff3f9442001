"""Runs a workload on the engine or on a server, and collects the rows of `bench`'s table."""

import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from mtp_jax.drafters.auto import AUTO, Drafts
from mtp_jax.errors import CheckpointError
from mtp_jax.llm import LLM, engine_of
from mtp_jax.tools.bench.engine_timer import COMMON_TOKENS, EngineTimer, Prompts
from mtp_jax.tools.bench.profile import KernelTime
from mtp_jax.tools.bench.timing import Timing, Trial, median_timings
from mtp_jax.tools.bench.transformers_timer import TransformersTimer

if TYPE_CHECKING:  # It imports httpx, which timing the engine must not need.
    from mtp_jax.tools.bench.server_timer import ServerTimer

# A real acceptance rate needs real text. These suit the demo as well as a published model.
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
_DEFAULT_CONTEXT = 32  # Random tokens in each prompt, for a model with no tokenizer.


@dataclass(frozen=True)
class Workload:
    prefill_tokens: int
    batch_sizes: Sequence[int]
    drafts: Sequence[Drafts]
    context: int | None  # Random tokens in each decoding prompt. None uses short questions.
    steps: int
    repeats: int
    acceptance: float | None  # The rate to simulate. None keeps the drafter's own drafts.
    common_tokens: int = COMMON_TOKENS  # Random prompts and random weights use only so many ids.


@dataclass(frozen=True)
class Measurement:
    """One line of the table. Speeds are in tokens per second, over the whole batch."""

    work: str  # "prefill" or "decode".
    batch: int
    k: Drafts | None  # None for a server, whose k is not known.
    speed: float
    simulated_acceptance: float | None = None
    tokens_per_step: float | None = None  # For each request.
    floor_speed: float | None = None  # The roofline: the speed if only memory traffic took time.
    transformers_speed: float | None = None
    outside_shortlist: float | None = None  # The share of the tokens, if the drafter has one.


@dataclass(frozen=True)
class Profile:
    batch: int
    k: int
    kernels: list[KernelTime]
    # The distinct experts of one layer in one step, and what the roofline takes that to be.
    experts_read: float | None = None
    experts_assumed: float | None = None


def time_engine(
    llm: LLM, baseline: TransformersTimer | None, workload: Workload, bandwidth: float
) -> list[Measurement]:
    """Time one prefill, and a decode for each batch size and k. `bandwidth` is in bytes/s."""
    timer = EngineTimer(llm, workload.common_tokens)
    prefill_prompt, decode_prompts = _prompts(llm, workload)
    batches = {batch: decode_prompts[:batch] for batch in workload.batch_sizes}
    drafts = list(workload.drafts)
    if workload.acceptance is not None:
        drafts.append(0)  # The simulation first generates the answers without drafts.
    timer.compile(workload.prefill_tokens, list(batches.values()), drafts)

    trials: dict[Hashable, Trial] = {"prefill": partial(timer.prefill, prefill_prompt)}
    if baseline:
        trials["baseline", "prefill"] = partial(baseline.prefill, prefill_prompt)
    for batch, prompts in batches.items():
        for k in workload.drafts:
            trials[batch, k] = partial(
                timer.decode, prompts, k, workload.steps, workload.acceptance
            )
        if baseline:
            trials["baseline", batch] = partial(baseline.decode, prompts, workload.steps)
    timings = median_timings(trials, workload.repeats)

    def baseline_speed(work: Hashable) -> float | None:
        return timings["baseline", work].speed if baseline else None

    prefill = Measurement(
        work="prefill",
        batch=1,
        k=0,
        speed=timings["prefill"].speed,
        transformers_speed=baseline_speed("prefill"),
    )
    rows = [prefill]
    for batch, prompts in batches.items():
        for k in workload.drafts:
            timing = timings[batch, k]
            row = Measurement(
                work="decode",
                batch=batch,
                k=k,
                speed=timing.speed,
                simulated_acceptance=workload.acceptance if k else None,
                tokens_per_step=timing.tokens / batch / workload.steps,
                floor_speed=_roofline(llm, prompts, k, workload.steps, timing, bandwidth),
                transformers_speed=baseline_speed(batch),
                outside_shortlist=timing.outside_shortlist if k else None,
            )
            rows.append(row)
    return rows


def profile_engine(llm: LLM, workload: Workload) -> list[Profile]:
    """Profile a decode step at each batch size, with the largest k of the workload."""
    timer = EngineTimer(llm, workload.common_tokens)
    _, prompts = _prompts(llm, workload)
    footprint = engine_of(llm).capacity.footprint
    k = max(map(footprint.most_drafts, workload.drafts))
    profiles = []
    for batch in workload.batch_sizes:
        kernels = timer.profile(prompts[:batch], k, _PROFILED_STEPS, workload.acceptance)
        read = timer.experts_read(prompts[:batch], k, workload.steps, workload.acceptance)
        mixture = footprint.config.mixture
        assumed = mixture.experts * mixture.share_chosen(batch * (k + 1)) if mixture else None
        profiles.append(Profile(batch, k, kernels, read, assumed))
    return profiles


def time_server(timer: "ServerTimer", workload: Workload) -> list[Measurement]:
    """Time one prefill, and concurrent requests of `workload.steps` tokens for each batch size."""
    questions = _QUESTIONS * max(workload.batch_sizes)
    trials: dict[Hashable, Trial] = {"prefill": partial(timer.prefill, workload.prefill_tokens)}
    for batch in workload.batch_sizes:
        trials[batch] = partial(timer.decode, questions[:batch], workload.steps)
    timings = median_timings(trials, workload.repeats)
    rows = [Measurement("prefill", batch=1, k=None, speed=timings["prefill"].speed)]
    for batch in workload.batch_sizes:
        rows.append(Measurement("decode", batch, k=None, speed=timings[batch].speed))
    return rows


def _roofline(
    llm: LLM, prompts: Prompts, k: Drafts, steps: int, timing: Timing, bandwidth: float
) -> float | None:
    """Return the speed that a decode trial would have had if only its memory traffic took time."""
    if k == AUTO:  # The traffic depends on the k of each step.
        return None
    batch = len(prompts)
    mean_context = statistics.mean(map(len, prompts)) + timing.tokens / batch / 2
    step_bytes = engine_of(llm).capacity.footprint.step_bytes(batch, int(k), mean_context)
    return timing.tokens * bandwidth / (steps * step_bytes)


def _prompts(llm: LLM, workload: Workload) -> tuple[list[int], list[list[int]]]:
    """Return the prompt whose prefill is timed, and enough prompts for the largest decode batch."""
    frontend = engine_of(llm).frontend
    largest_batch = max(workload.batch_sizes)
    rng = np.random.default_rng(0)
    prefill_prompt = rng.integers(frontend.vocab_size, size=workload.prefill_tokens).tolist()
    if workload.context or frontend.tokenizer is None:
        shape = (largest_batch, workload.context or _DEFAULT_CONTEXT)
        random_prompts = rng.integers(min(frontend.vocab_size, workload.common_tokens), size=shape)
        return prefill_prompt, random_prompts.tolist()
    questions = [_question_prompt(llm, question) for question in _QUESTIONS]
    return prefill_prompt, questions * largest_batch


def _question_prompt(llm: LLM, question: str) -> list[int]:
    try:
        return llm.chat_prompt([{"role": "user", "content": question}])["prompt_token_ids"]
    except CheckpointError:  # A base model may have no chat template.
        return llm.tokenize(question)
