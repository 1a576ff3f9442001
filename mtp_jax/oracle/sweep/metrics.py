"""Reads how many drafts a server accepted from its Prometheus metrics."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families
from pydantic import Field, FiniteFloat, PositiveInt

from mtp_jax.limits import MAX_BLOCK_DRAFTS

SampleKey = tuple[str, str | None]
"""A metric's name, and its `position` label if it has one."""

_VLLM_STEPS = ("vllm:spec_decode_num_drafts_total", None)
_VLLM_DRAFT_TOKENS = ("vllm:spec_decode_num_draft_tokens_total", None)
_VLLM_ACCEPTED_BY_POSITION = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
_SGLANG_ACCEPT_LENGTH = ("sglang:spec_accept_length", None)
_NEARLY_ALL = 0.95
_MAX_VALUE = 2.0**63


@dataclass(frozen=True)
class Acceptance:
    """Draft acceptance over some traffic. The annotations check it when a sweep file is read."""

    per_step: FiniteFloat  # The mean number of drafts that a step accepted.
    # For each draft position, the share of steps that accepted every draft up to it.
    by_position: (
        Annotated[list[FiniteFloat], Field(min_length=1, max_length=MAX_BLOCK_DRAFTS)] | None
    ) = None
    steps: PositiveInt | None = None


def acceptance_between(before: str, after: str) -> Acceptance | None:
    """Compare two scrapes of vLLM's counters, or else read SGLang's recent mean from the second."""
    old = _samples(before)
    new = _samples(after)
    steps = new[_VLLM_STEPS] - old[_VLLM_STEPS]
    if before and steps >= 1:
        keys = [(_VLLM_ACCEPTED_BY_POSITION, str(position)) for position in range(MAX_BLOCK_DRAFTS)]
        rates = [(new[key] - old[key]) / steps for key in keys if key in new]
        if _VLLM_DRAFT_TOKENS in new:
            drafted = new[_VLLM_DRAFT_TOKENS] - old[_VLLM_DRAFT_TOKENS]
            # If the number of drafts varies, only the first position was tried at every step.
            if drafted < _NEARLY_ALL * steps * len(rates):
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
