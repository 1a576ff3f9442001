"""Generates each prompt's output at each k, and records what was accepted and how long it took."""

import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from mtp_jax.engine.outputs import CompletionOutput
from mtp_jax.errors import InputError
from mtp_jax.llm import LLM, engine_of
from mtp_jax.tools.acceptance.counts import DraftCounts, expected_counts, observed_counts
from mtp_jax.tools.acceptance.prompts import Example
from mtp_jax.tools.acceptance.rejection import RULES, acceptance_probabilities
from mtp_jax.utils.progress import progress_bar


@dataclass(frozen=True)
class Trial:
    """The measurements of one batch of prompts, all of one category, at one temperature and k."""

    category: str | None
    temperature: float
    k: int
    counts: dict[str, list[DraftCounts]]  # For each acceptance rule, one entry per prompt.
    seconds: float
    baseline_seconds: float  # For the same outputs with no drafts.
    ids: Sequence[Any] = ()
    outputs: Sequence[list[int]] = ()


def measure(
    llm: LLM,
    examples: Sequence[Example],
    ks: Sequence[int],
    temperatures: Sequence[float],
    *,
    other_rules: bool,
) -> list[Trial]:
    """Run all the examples at each temperature and k.

    Every k runs on one batch before the next batch starts, so that a drift in the machine's speed
    affects all of them alike.
    """
    engine = engine_of(llm)
    slots = engine.capacity.slots
    decode_sizes = {engine.decode_size(count + 1) for count in range(min(len(examples), slots))}
    trials = []
    with progress_bar("Measuring", len(examples) * len(temperatures)) as advance:
        engine.compile([], product(sorted(decode_sizes), (0, *ks)))
        for temperature in temperatures:
            for batch in _batches(examples, slots):
                batch = [example.at_temperature(temperature) for example in batch]
                trials += _measure_batch(llm, batch, ks, other_rules)
                advance(len(batch))
    return trials


def _batches(examples: Sequence[Example], size: int) -> Iterator[list[Example]]:
    """Yield batches of at most `size` examples that do not mix categories."""
    by_category = defaultdict(list)
    for example in examples:
        by_category[example.category].append(example)
    for members in by_category.values():
        for start in range(0, len(members), size):
            yield members[start : start + size]


def _measure_batch(
    llm: LLM, batch: list[Example], ks: Sequence[int], other_rules: bool
) -> list[Trial]:
    baseline, baseline_seconds = _generate_timed(llm, batch, k=0)
    drafts_blocks = engine_of(llm).setup.drafting.block_drafter is not None

    @cache
    def probabilities(k: int) -> list[dict[str, np.ndarray]]:
        return [
            acceptance_probabilities(llm, example.prompt, example.params, output, k)
            for example, output in zip(batch, baseline, strict=True)
        ]

    trials = []
    for k in ks:
        outputs, seconds = _generate_timed(llm, batch, k)
        if [out.token_ids for out in outputs] != [out.token_ids for out in baseline]:
            warnings.warn(
                "the output changed with the number of drafts; run `mtp-jax doctor` to see why",
                stacklevel=2,
            )
        observed = [observed_counts(out.steps or (), len(out.token_ids), k) for out in outputs]
        counts = {"coupled": observed}
        if other_rules:
            # A chain's first drafts are the same at any k, but a block's depend on its length.
            each = probabilities(k if drafts_blocks else max(ks))
            for rule in RULES:
                counts[rule] = [expected_counts(by_rule[rule][:, :k]) for by_rule in each]
        first = batch[0]
        about = first.category, first.params.temperature, k
        ids = [example.id for example in batch]
        texts = [out.token_ids for out in outputs]
        trials.append(Trial(*about, counts, seconds, baseline_seconds, ids, texts))
    return trials


def _generate_timed(llm: LLM, batch: list[Example], k: int) -> tuple[list[CompletionOutput], float]:
    """Return the batch's outputs, and the seconds that its decode steps took."""
    engine = engine_of(llm)
    requests = [
        engine.new_request(str(index), example.prompt, example.params)
        for index, example in enumerate(batch)
    ]
    prefilled: set[str] = set()
    seconds = 0.0
    # If the engine ran ahead, part of a step's time would be counted in the step before it.
    with engine.exclusive(), engine.overriding(k=k, run_ahead=False):
        for request in requests:
            engine.add(request)
        while engine.has_unfinished_requests():
            start = time.perf_counter()
            advanced = engine.step()
            elapsed = time.perf_counter() - start
            # A request's first token comes from prefill, and every later one from decode.
            if any(request.id in prefilled for request in advanced):
                seconds += elapsed
            prefilled.update(request.id for request in advanced)
    outputs = [request.output().outputs[0] for request in requests]
    for output in outputs:
        if output.error:  # The checkpoint gave NaN or infinite logits.
            raise InputError(output.error)
    return outputs, seconds
