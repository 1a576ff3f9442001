"""What the scheduler tells the engine to do for one step."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from mtp_jax.engine.scheduler.sequence import Sequence

S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class Start(Generic[S]):
    """Put a sequence's sampling parameters, and the counts of its output, in its slot."""

    seq: S
    slot: int


@dataclass(frozen=True)
class Restore(Generic[S]):
    """Copy a snapshot of the recurrent state from the prefix cache into a slot."""

    seq: S
    slot: int
    snapshot: int


Transfer = Start[S] | Restore[S]
"""Each names its slot, which its sequence may have lost by the end of the same plan."""


@dataclass
class Plan(Generic[S]):
    """The transfers are made first, in order. Then the step prefills or decodes, never both."""

    transfers: list[Transfer[S]] = field(default_factory=list)
    blocks: list[tuple[S, int]] = field(default_factory=list)  # To prefill, with their starts.
    snapshots: list[int] = field(default_factory=list)  # Where to save the state after each block.
    decoding: list[S] = field(default_factory=list)
    preemptions: int = 0  # Since the plan before.
