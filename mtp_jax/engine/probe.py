"""TEMPORARY."""

from mtp_jax.engine.scheduler.sequence import Sequence
from mtp_jax.limits import pages_for


def borrow_seat(tokens: list[int], spare: int) -> Sequence:
    return Sequence.placed(tokens, 1, range(1, 1 + pages_for(len(tokens) + spare)))
