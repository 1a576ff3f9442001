"""How many drafts a server says it accepted, and how many our head gets on the same text."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int
from prometheus_client.parser import text_string_to_metric_families

from mtp_jax.engine.programs import jitted
from mtp_jax.engine.runner import Runner
from mtp_jax.limits import MAX_DRAFTS
from mtp_jax.oracle.output import Output
from mtp_jax.oracle.rescoring import hidden_states, seated

_LEAST_SHARE = 0.8  # Of our acceptance. Rounding costs a sound head a few percent.


@dataclass(frozen=True)
class Acceptance:
    per_step: float  # Accepted drafts.
    by_position: list[float] | None = (
        None  # The share of steps that accepted the drafts up to each.
    )
    steps: int | None = None


def acceptance_between(before: str, after: str) -> Acceptance | None:
    """From two scrapes: vLLM's counters, or else SGLang's recent mean."""
    old = _samples(before)
    new = _samples(after)
    steps = new[_STEPS] - old[_STEPS]
    if before and steps >= 1:
        keys = [(_BY_POSITION, str(position)) for position in range(MAX_DRAFTS)]
        shares = [(new[key] - old[key]) / steps for key in keys if key in new]
        # Where steps draft different numbers of tokens, only the first is sure to have been tried.
        if _DRAFTED in new and new[_DRAFTED] - old[_DRAFTED] < _FULL * steps * len(shares):
            shares = shares[:1]
        return Acceptance(sum(shares), shares, int(steps)) if shares else None
    return Acceptance(new[_LENGTH] - 1) if new[_LENGTH] >= 1 else None


_STEPS = ("vllm:spec_decode_num_drafts_total", None)
_LENGTH = ("sglang:spec_accept_length", None)
_DRAFTED = ("vllm:spec_decode_num_draft_tokens_total", None)
_FULL = 0.95
_BY_POSITION = "vllm:spec_decode_num_accepted_tokens_per_pos_total"


def _samples(scrape: str) -> defaultdict[tuple[str, str | None], float]:
    """Counters are summed over a server's engines, and of a gauge the largest stands."""
    values: defaultdict[tuple[str, str | None], float] = defaultdict(float)
    with suppress(ValueError):
        for family in text_string_to_metric_families(scrape):
            for x in (x for x in family.samples if math.isfinite(x.value)):
                key = x.name, x.labels.get("position")
                values[key] = max(values[key], x.value) if key == _LENGTH else values[key] + x.value
    return values


def our_acceptance(runner: Runner, outputs: Sequence[Output], k: int) -> Acceptance | None:
    """As if greedy drafts had been checked against these outputs. Steps cut short are left out."""
    accepted = []
    for right in right_drafts(runner, outputs, k):
        at = 0
        while at + k <= len(right):
            accepted.append(right[at])
            at += right[at] + 1
    if not accepted:
        return None
    shares = [float(np.mean(np.array(accepted) > position)) for position in range(k)]
    return Acceptance(sum(shares), shares, len(accepted))


def right_drafts(
    runner: Runner, outputs: Sequence[Output], k: int
) -> Iterator[Int[np.ndarray, " T"]]:
    """After each token but the last, how many of k drafts match the tokens that follow it.

    The chains run from the last token back, so that each overwrites only entries of the head's
    cache that no later chain reads.
    """
    size = runner.capacity.slots
    for group in seated(runner, outputs):
        hidden = hidden_states(runner, group)
        texts = [x.tokens for x in group.values()]
        batch = runner.decode_batch(list(group), 0, {}, size)
        rights = [np.zeros(len(text), int) for text in texts]
        for back in range(1, max(map(len, texts))):
            places = [max(len(text) - 1 - back, 0) for text in texts]
            offsets, token = np.zeros((2, size), np.int32)
            previous = np.zeros((size, hidden[0].shape[1]), np.float32)
            for row, (text, at) in enumerate(zip(texts, places, strict=True)):
                offsets[row] = at + 1 - len(text)
                token[row] = text[at]
                previous[row] = hidden[row][at]
            chains = []
            for depth in range(k):
                out, logits = runner.run(jitted.head_step, batch, offsets + depth, token, previous)
                previous = np.asarray(out)
                token = np.asarray(logits.argmax(1))
                chains.append(token)
            for right, text, at, chain in zip(
                rights, texts, places, np.transpose(chains), strict=False
            ):
                matches = [a == b for a, b in zip(chain, text[at + 1 :], strict=False)]
                right[at] = [*matches, False].index(False)
        yield from (right[:-1] for right in rights)


def falls_short(theirs: Acceptance, ours: Acceptance) -> bool:
    """By more than rounding and three standard errors, at any position that is known."""
    shares = ours.by_position or []
    steps = min(ours.steps or 1, theirs.steps or math.inf)
    errors = [3 * math.sqrt(max(p * (1 - p), 1 / steps) / steps) for p in shares]
    if theirs.by_position is None:
        return theirs.per_step < _LEAST_SHARE * ours.per_step - sum(errors)
    each = zip(theirs.by_position, shares, errors, strict=True)
    return any(their < _LEAST_SHARE * our - error for their, our, error in each)
