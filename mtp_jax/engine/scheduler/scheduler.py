"""Which requests hold slots and pages, and what the next step does. Plain Python, with no model."""

from collections import deque
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile, zip_longest
from operator import eq
from typing import Generic, Protocol, TypeVar

from mtp_jax.engine.scheduler.prefix_cache import PrefixCache, whole_blocks, worth_saving
from mtp_jax.engine.scheduler.sequence import Pool, Seat
from mtp_jax.limits import BLOCK, SCRATCH

S = TypeVar("S", bound=Seat)
S_contra = TypeVar("S_contra", bound=Seat, contravariant=True)


class Mover(Protocol[S_contra]):
    """Moves a sequence's state when it gains or loses its slot and pages, or skips ahead."""

    def move_in(self, seat: S_contra) -> None: ...

    def move_out(self, seat: S_contra) -> None: ...

    def restore(self, seat: S_contra, snapshot: int) -> None: ...


@dataclass
class Plan(Generic[S]):
    """A step prefills blocks, each given by its start, or it decodes. It never does both."""

    blocks: list[tuple[S, int]] = field(default_factory=list)
    snapshots: list[int] = field(default_factory=list)  # Where to save the state after each block.
    decoding: list[S] = field(default_factory=list)


class Scheduler(Generic[S]):
    """First come, first served. When pages run out the youngest sequence gives way.

    The pool must hold the longest sequence and a window, so the oldest can always finish. With no
    snapshots there is no prefix cache.
    """

    def __init__(
        self, slots: int, pages: int, snapshots: int, blocks_per_step: int, mover: Mover[S]
    ) -> None:
        rows = range(SCRATCH + 1, SCRATCH + 1 + slots + snapshots)
        self.free_slots = deque(rows[:slots])
        self.cache = PrefixCache(rows[slots:])
        self.pool = Pool(pages, self.cache)
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # Oldest first, and all older than any that wait.
        self._blocks_per_step = blocks_per_step
        self._mover = mover
        self._prefilled_last = False
        self._following: dict[S, tuple[S, int]] = {}  # Who waits for whom to read how many blocks.

    def add(self, seat: S) -> None:
        self.waiting.append(seat)

    def remove(self, seat: S) -> None:
        if seat.slot == SCRATCH:
            self.waiting.remove(seat)
        else:
            self._release(seat)
        seat.swapped = None
        seat.contents = []

    def plan(self, window: int) -> Plan[S]:
        """The next step, in which a sequence that decodes may write `window` positions."""
        for seat, (leader, count) in list(self._following.items()):
            if leader.slot == SCRATCH or leader.length >= count * BLOCK:
                del self._following[seat]
                self._catch_up(seat)
        while self.waiting and self.free_slots and self._admit(self.waiting[0], window):
            self.waiting.popleft()

        # The phases take turns, so that a long prompt does not stall those that are decoding.
        blocks = self._deal_blocks()
        if not blocks or self._prefilled_last:
            if decoding := self._make_room(window):
                self._prefilled_last = False
                return Plan(decoding=decoding)
            blocks = self._deal_blocks()
        self._prefilled_last = True
        snapshots = [
            self.cache.claim_snapshot() if start // BLOCK + 1 in seat.saves else SCRATCH
            for seat, start in reversed(blocks)  # If rows are short, the later blocks matter more.
        ]
        return Plan(blocks, snapshots[::-1])

    def file(self, plan: Plan[S]) -> None:
        """Tell the cache what a prefill wrote, once it has run."""
        for (seat, start), row in zip(plan.blocks, plan.snapshots, strict=True):
            self.pool.file(seat)
            if row != SCRATCH:
                self.cache.attach_snapshot(seat.shared[start // BLOCK], row)

    def preempt(self, seat: S) -> None:
        """Swap a running sequence out, to resume before any that has yet to start."""
        self._mover.move_out(seat)
        self._release(seat)
        self.waiting.appendleft(seat)

    def _admit(self, seat: S, window: int) -> bool:
        if self.cache.enabled and not seat.contents:
            seat.contents = whole_blocks(seat.prompt)
            seat.saves = worth_saving(len(seat.prompt))
        self._share_cached(seat)
        if not self.pool.reserve(seat, window):
            self.pool.release(seat)
            return False
        seat.slot = self.free_slots.popleft()
        self._mover.move_in(seat)
        self._catch_up(seat)
        self._follow(seat)
        self.running.append(seat)
        return True

    def _share_cached(self, seat: S) -> None:
        """Take the cache's pages for what it has read already, and up to the last snapshot."""
        found = self.cache.match(seat.salt, seat.contents)
        saved = {count for count, block in enumerate(found, 1) if block.snapshot != SCRATCH}
        usable = max([seat.length // BLOCK, *(count for count in saved if count <= seat.skippable)])
        self.pool.share(seat, found[len(seat.shared) : usable])
        # Where two prompts have parted, more are likely to.
        seat.saves = (seat.saves | {len(found)}) - saved

    def _catch_up(self, seat: S) -> None:
        self._share_cached(seat)
        if (gain := len(seat.shared) * BLOCK - seat.length) > 0:
            self._mover.restore(seat, self.cache.use_snapshot(seat.shared[-1]))
            seat.length = seat.length + gain
            seat.skipped = seat.skipped + gain

    def _follow(self, seat: S) -> None:
        """Rather than read the same blocks beside an older sequence, wait for its snapshot."""
        most = seat.length // BLOCK
        wanted = seat.contents[: seat.skippable]
        for other in self.running:
            if other.salt == seat.salt and other.length < len(other.prompt):
                common = sum(takewhile(bool, map(eq, wanted, other.contents)))
                if common > max(most, other.length // BLOCK):
                    most = common
                    self._following[seat] = (other, common)
        if seat in self._following:
            self._following[seat][0].saves.add(most)

    def _deal_blocks(self) -> list[tuple[S, int]]:
        """A block to each prompt in turn, so that a short one is not stuck behind a long one."""
        queues = [
            [
                (seat, start)
                for start in range(seat.length, len(seat.prompt), BLOCK)[: self._blocks_per_step]
            ]
            for seat in self.running
            if seat not in self._following
        ]
        dealt = filter(None, chain.from_iterable(zip_longest(*queues)))
        return list(islice(dealt, self._blocks_per_step))

    def _make_room(self, window: int) -> list[S]:
        """The sequences that decode, once each has pages for its window."""
        decoding = []
        for seat in self.running:  # Preemption shortens the list only from its end.
            if seat.length >= len(seat.prompt):
                while seat.slot != SCRATCH and not self.pool.reserve(seat, window):
                    self.preempt(self.running[-1])
                if seat.slot != SCRATCH:
                    decoding.append(seat)
        return decoding

    def _release(self, seat: S) -> None:
        self.running.remove(seat)
        self._following.pop(seat, None)
        self.free_slots.append(seat.slot)
        self.pool.release(seat)
        seat.slot = SCRATCH
