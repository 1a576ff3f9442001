"""Measures our drafter's acceptance on a server's own outputs, and compares the server's to it.

A miswired drafter leaves a server's outputs correct, and shows only in how few drafts are accepted.
"""

import math
from collections.abc import Sequence

import numpy as np

from mtp_jax.engine.scoring import Scorer
from mtp_jax.oracle.inputs.outputs import Output
from mtp_jax.oracle.scoring.drafts import matching_drafts
from mtp_jax.oracle.sweep.metrics import Acceptance

_MIN_RATIO = 0.8  # Of the server's acceptance to ours. Rounding costs a correct head a few percent.
_STANDARD_ERRORS = 3


def our_acceptance(scorer: Scorer, outputs: Sequence[Output], k: int) -> Acceptance | None:
    """Simulate decoding `outputs` with k greedy drafts a step. Steps cut short are left out."""
    accepted_by_step = []
    for matches in matching_drafts(scorer, outputs, k):
        position = 0
        while position + k <= len(matches):
            accepted_by_step.append(matches[position])
            position += matches[position] + 1
    if not accepted_by_step:
        return None
    accepted = np.array(accepted_by_step)
    rates = [float(np.mean(accepted > depth)) for depth in range(k)]
    return Acceptance(sum(rates), rates, len(accepted))


def falls_short(theirs: Acceptance, ours: Acceptance) -> bool:
    """Whether the server accepts fewer drafts than rounding and chance explain, at any position."""
    our_rates = ours.by_position or []
    steps = min(ours.steps or 1, theirs.steps or math.inf)
    variances = [max(rate * (1 - rate), 1 / steps) / steps for rate in our_rates]
    slacks = [_STANDARD_ERRORS * math.sqrt(variance) for variance in variances]
    if theirs.by_position is None:
        return theirs.per_step < _MIN_RATIO * ours.per_step - sum(slacks)
    return any(
        their_rate < _MIN_RATIO * our_rate - slack
        for their_rate, our_rate, slack in zip(theirs.by_position, our_rates, slacks, strict=True)
    )
