"""Counts the drafts that one output tried and accepted, as observed or in expectation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtp_jax.engine.outputs import Step


class DraftCounts(NamedTuple):
    """The counts of one output, or of several along a leading axis.

    A draft counts as tried if all the drafts before it in its step were accepted and the output
    continues that far. The last axis of `tried` and `accepted` is the draft's position in its step.
    """

    tried: Float[np.ndarray, "*outputs k"]
    accepted: Float[np.ndarray, "*outputs k"]
    steps: Float[np.ndarray, "*outputs"]
    tokens: Float[np.ndarray, "*outputs"]  # Without the first, which comes from prefill.


def observed_counts(steps: Sequence[Step], length: int, k: int) -> DraftCounts:
    """Count what the engine did in the traced `steps` of an output of `length` tokens."""
    tried = np.zeros(k)
    accepted = np.zeros(k)
    for step in steps:
        tried[: min(step.accepted + 1, length - step.position)] += 1
        accepted[: step.accepted] += 1
    return DraftCounts(tried, accepted, np.array(float(len(steps))), np.array(length - 1.0))


def expected_counts(probabilities: Float[np.ndarray, "T k"]) -> DraftCounts:
    """Return the expected counts of an output under a rule that accepts drafts at random.

    `probabilities[t, d]` is the probability that a step which starts at token t accepts its draft
    d, given that it tries it.
    """
    length, k = probabilities.shape
    tried = np.zeros(k)
    accepted = np.zeros(k)
    starts = np.zeros(length + k + 1)  # The probability that a step starts at each token.
    starts[0] = 1
    for start in range(length):
        reached = starts[start]  # The probability that this step gets to the next draft.
        drafts = min(k, length - start)
        for depth in range(drafts):
            tried[depth] += reached
            starts[start + depth + 1] += reached * (1 - probabilities[start, depth])
            reached *= probabilities[start, depth]
            accepted[depth] += reached
        starts[start + drafts + 1] += reached
    return DraftCounts(tried, accepted, np.array(starts[:length].sum()), np.array(float(length)))
