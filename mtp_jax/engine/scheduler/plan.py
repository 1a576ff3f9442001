"""What the scheduler tells the engine to do for one step."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from mtp_jax.engine.scheduler.sequence import Sequence

S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class Start(Generic[S]):
    """Put a new sequence's sampling parameters in its slot."""

    seq: S
    slot: int


@dataclass(frozen=True)
class Restore(Generic[S]):
    """Copy a snapshot of the recurrent state from the prefix cache into a slot."""

    seq: S
    slot: int
    snapshot: int


@dataclass(frozen=True)
class SwapOut(Generic[S]):
    """Copy a preempted sequence's slot and pages to host memory."""

    seq: S
    slot: int
    pages: tuple[int, ...]


@dataclass(frozen=True)
class SwapIn(Generic[S]):
    """Copy them back. The first `num_cached` pages are the prefix cache's and are not written."""

    seq: S
    slot: int
    pages: tuple[int, ...]
    num_cached: int


Transfer = Start[S] | Restore[S] | SwapOut[S] | SwapIn[S]
"""Each names its slot and pages, which may be another sequence's by the end of the same plan."""


@dataclass
class Plan(Generic[S]):
    """The transfers are made first, in order. Then the step prefills or decodes, never both."""

    transfers: list[Transfer[S]] = field(default_factory=list)
    blocks: list[tuple[S, int]] = field(default_factory=list)  # To prefill, with their starts.
    snapshots: list[int] = field(default_factory=list)  # Where to save the state after each block.
    decoding: list[S] = field(default_factory=list)
