"""Reads how many drafts a server accepted, from its Prometheus metrics or from its replies."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families
from pydantic import Field, FiniteFloat, PositiveInt

from mtp_jax.errors import require_int
from mtp_jax.limits import MAX_BLOCK_DRAFTS
from mtp_jax.utils.json_fields import JsonObject, optional_object

SampleKey = tuple[str, str | None]
"""A metric's name, and its `position` label if it has one."""

# llama.cpp has vLLM's counters, under its own prefix.
_PREFIXES = "vllm:spec_decode_num_", "llamacpp:spec_decode_num_"
_SGLANG_ACCEPT_LENGTH = ("sglang:spec_accept_length", None)
_NEARLY_ALL = 0.95
_MAX_VALUE = 2**63


@dataclass(frozen=True)
class Acceptance:
    """Draft acceptance over some traffic. The annotations check it when a sweep file is read."""

    per_step: FiniteFloat  # The mean number of drafts that a step accepted.
    # For each draft position, the share of steps that accepted every draft up to it.
    by_position: (
        Annotated[list[FiniteFloat], Field(min_length=1, max_length=MAX_BLOCK_DRAFTS)] | None
    ) = None
    steps: PositiveInt | None = None


class Drafted(NamedTuple):
    """What llama.cpp counts in each reply."""

    tokens: int
    drafts: int
    accepted: int

    @staticmethod
    def of(reply: JsonObject) -> "Drafted":
        timings = optional_object(reply, "timings")
        keys = "predicted_n", "draft_n", "draft_n_accepted"
        return Drafted(*(require_int(key, timings.get(key) or 0, 0, _MAX_VALUE) for key in keys))


def acceptance_in(replies: Sequence[Drafted]) -> Acceptance | None:
    """Each step gives one token besides its accepted drafts, but need not have any draft."""
    steps = sum(min(one.tokens - 1 - one.accepted, one.drafts) for one in replies if one.drafts)
    if steps < 1:
        return None
    return Acceptance(sum(one.accepted for one in replies) / steps, None, steps)


def acceptance_between(before: str, after: str) -> Acceptance | None:
    """Compare two scrapes of the counters, or else read SGLang's recent mean from the second."""
    old = _samples(before)
    new = _samples(after)
    for prefix in _PREFIXES:
        rise = {
            (name.removeprefix(prefix), position): value - old[name, position]
            for (name, position), value in new.items()
            if name.startswith(prefix)
        }
        steps = rise.get(("drafts_total", None), 0)
        if before and steps >= 1:
            keys = [("accepted_tokens_per_pos_total", str(at)) for at in range(MAX_BLOCK_DRAFTS)]
            rates = [rise[key] / steps for key in keys if key in rise]
            # If the number of drafts varies, only the first position was tried at every step.
            if rise.get(("draft_tokens_total", None), math.inf) < _NEARLY_ALL * steps * len(rates):
                rates = rates[:1]
            return Acceptance(sum(rates), rates, int(steps)) if rates else None
    accept_length = new[_SGLANG_ACCEPT_LENGTH]  # This counts the target model's own token too.
    return Acceptance(accept_length - 1) if accept_length >= 1 else None


def _samples(scrape: str) -> defaultdict[SampleKey, float]:
    """Combine the samples of a server's engines. Counters add up, and a gauge takes its maximum."""
    values: defaultdict[SampleKey, float] = defaultdict(float)
    for family in _families(scrape):
        for sample in family.samples:
            if not abs(sample.value) < _MAX_VALUE:  # NaN is left out too.
                continue
            key = sample.name, sample.labels.get("position")
            if key == _SGLANG_ACCEPT_LENGTH:
                values[key] = max(values[key], sample.value)
            else:
                values[key] += sample.value
    return values


def _families(scrape: str) -> list[Metric]:
    """Parse as far as the text is valid, since a server need not have metrics at all."""
    families = []
    # On malformed text, the parser raises any of these.
    with suppress(ValueError, IndexError, OverflowError):
        for family in text_string_to_metric_families(scrape):
            families.append(family)
    return families
