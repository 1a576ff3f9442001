"""Which requests hold slots and pages, and what the next step does. Plain Python, with no model."""

from collections import deque
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from typing import Any, Generic, Protocol, TypeVar

from mtp_jax.engine.limits import SCRATCH, pages_for
from mtp_jax.ops import BLOCK


@dataclass(eq=False)
class Seat:
    """What the scheduler knows of a sequence. Whoever runs a step advances `length`."""

    prompt: list[int]
    length: int = field(default=0, init=False)  # Tokens that the model has read.
    slot: int = field(default=SCRATCH, init=False)
    pages: list[int] = field(default_factory=list, init=False)
    swapped: Any = field(default=None, init=False)  # Its state, while that is in host memory.


S = TypeVar("S", bound=Seat)
S_contra = TypeVar("S_contra", bound=Seat, contravariant=True)


class Mover(Protocol[S_contra]):
    """Moves a sequence's state when it gains or loses its slot and pages."""

    def move_in(self, seat: S_contra) -> None: ...

    def move_out(self, seat: S_contra) -> None: ...


@dataclass
class Plan(Generic[S]):
    """A step prefills blocks, each given by its start, or it decodes. It never does both."""

    blocks: list[tuple[S, int]] = field(default_factory=list)
    decoding: list[S] = field(default_factory=list)


class Scheduler(Generic[S]):
    """First come, first served. When pages run out the youngest sequence gives way.

    The pool must hold the longest sequence and a window, so the oldest can always finish.
    """

    def __init__(self, slots: int, pages: int, blocks_per_step: int, mover: Mover[S]) -> None:
        self.free_slots = deque(range(SCRATCH + 1, SCRATCH + 1 + slots))
        self.free_pages = deque(range(SCRATCH + 1, SCRATCH + 1 + pages))
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # Oldest first, and all older than any that wait.
        self.preemptions = 0
        self._blocks_per_step, self._mover, self._prefilled_last = blocks_per_step, mover, False

    def add(self, seat: S) -> None:
        self.waiting.append(seat)

    def remove(self, seat: S) -> None:
        if seat.slot == SCRATCH:
            self.waiting.remove(seat)
        else:
            self._release(seat)
        seat.swapped = None

    def plan(self, window: int) -> Plan[S]:
        """The next step, in which a sequence that decodes may write `window` positions."""
        while self.waiting and self.free_slots and self._reserve(self.waiting[0], window):
            seat = self.waiting.popleft()
            seat.slot = self.free_slots.popleft()
            self.running.append(seat)
            self._mover.move_in(seat)

        # The phases take turns, so that a long prompt does not stall those that are decoding.
        blocks = self._deal_blocks()
        if not blocks or self._prefilled_last:
            if decoding := self._make_room(window):
                self._prefilled_last = False
                return Plan(decoding=decoding)
            blocks = self._deal_blocks()
        self._prefilled_last = True
        return Plan(blocks=blocks)

    def preempt(self, seat: S) -> None:
        """Swap a running sequence out, to resume before any that has yet to start."""
        self._mover.move_out(seat)
        self._release(seat)
        self.waiting.appendleft(seat)
        self.preemptions += 1

    def _deal_blocks(self) -> list[tuple[S, int]]:
        """A block to each prompt in turn, so that a short one is not stuck behind a long one."""
        queues = [
            [
                (seat, start)
                for start in range(seat.length, len(seat.prompt), BLOCK)[: self._blocks_per_step]
            ]
            for seat in self.running
        ]
        dealt = filter(None, chain.from_iterable(zip_longest(*queues)))
        return list(islice(dealt, self._blocks_per_step))

    def _make_room(self, window: int) -> list[S]:
        """The sequences that decode, once each has pages for its window."""
        decoding = []
        for seat in self.running:  # Preemption shortens the list only from its end.
            if seat.length >= len(seat.prompt):
                while seat.slot != SCRATCH and not self._reserve(seat, window):
                    self.preempt(self.running[-1])
                if seat.slot != SCRATCH:
                    decoding.append(seat)
        return decoding

    def _reserve(self, seat: S, window: int) -> bool:
        needed = pages_for(max(seat.length, len(seat.prompt)) + window) - len(seat.pages)
        if needed > len(self.free_pages):
            return False
        seat.pages += [self.free_pages.popleft() for _ in range(needed)]
        return True

    def _release(self, seat: S) -> None:
        self.running.remove(seat)
        self.free_slots.append(seat.slot)
        self.free_pages.extend(seat.pages)
        seat.slot, seat.pages = SCRATCH, []
