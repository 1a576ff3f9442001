"""Counts of what one answer's steps accepted: as they ran, or as expected under another rule."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtp_jax.engine.outputs import Step


class Tally(NamedTuple):
    """A draft is tried if all before it were accepted, and the answer goes on that far."""

    tried: Float[np.ndarray, "*answers k"]
    accepted: Float[np.ndarray, "*answers k"]
    steps: Float[np.ndarray, "*answers"]
    tokens: Float[np.ndarray, "*answers"]  # After the first, which comes from prefill.


def traced(steps: Sequence[Step], length: int, k: int) -> Tally:
    tried, accepted = np.zeros((2, k))
    for step in steps:
        tried[: min(step.accepted + 1, length - step.position)] += 1
        accepted[: step.accepted] += 1
    return Tally(tried, accepted, np.array(float(len(steps))), np.array(length - 1.0))


def expected(chances: Float[np.ndarray, "T k"]) -> Tally:
    """`chances[t, d]`: that a step which starts at token t accepts draft d, if it tries it."""
    length, k = chances.shape
    tried, accepted = np.zeros((2, k))
    starts = np.zeros(length + k + 1)  # The chance that a step starts at each token.
    starts[0] = 1
    for start in range(length):
        alive = starts[start]
        room = min(k, length - start)
        for depth in range(room):
            tried[depth] += alive
            starts[start + depth + 1] += alive * (1 - chances[start, depth])
            alive *= chances[start, depth]
            accepted[depth] += alive
        starts[start + room + 1] += alive
    return Tally(tried, accepted, np.array(starts[:length].sum()), np.array(float(length)))
