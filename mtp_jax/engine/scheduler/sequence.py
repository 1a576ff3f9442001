"""A sequence as the scheduler sees it, and the pool from which it has its pages."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mtp_jax.engine.scheduler.prefix_cache import Block, PrefixCache
from mtp_jax.limits import BLOCK, SCRATCH, pages_for


@dataclass(eq=False)
class Seat:
    """Whoever runs a step advances `length`."""

    prompt: list[int]
    salt: str | None = None  # Only prompts with the same one share blocks.
    may_skip: bool = True  # False if its prompt is to be scored, and so must be read.
    length: int = field(default=0, init=False)  # Tokens that the model has read.
    unread: int = field(default=0, init=False)  # The most that steps in flight may add to that.
    skipped: int = field(default=0, init=False)  # Tokens that came from the cache.
    slot: int = field(default=SCRATCH, init=False)
    pages: list[int] = field(default_factory=list, init=False)
    swapped: Any = field(default=None, init=False)  # Its state, while that is in host memory.
    contents: list[bytes] = field(default_factory=list, init=False)  # Of its whole blocks.
    shared: list[Block] = field(default_factory=list, init=False)  # These own its first pages.
    saves: set[int] = field(default_factory=set, init=False)  # Take snapshots after so many blocks.

    @property
    def skippable(self) -> int:
        """In blocks. The last is always read, since the first token comes from prefill."""
        return (len(self.prompt) - 1) // BLOCK * self.may_skip


class Pool:
    """A page is free, or one seat's own, or the cache's. Nothing writes to the cache's."""

    def __init__(self, pages: int, cache: PrefixCache) -> None:
        self.free = deque(range(SCRATCH + 1, SCRATCH + 1 + pages))
        self.cache = cache

    @property
    def available(self) -> int:
        return len(self.free) + len(self.cache.idle)

    def reserve(self, seat: Seat, window: int) -> bool:
        """Give it pages for its prompt, its output so far and `window` more, if there are any."""
        reach = max(seat.length, len(seat.prompt)) + seat.unread + window
        needed = pages_for(reach) - len(seat.pages)
        if needed > self.available:
            return False
        for _ in range(needed):
            seat.pages.append(self.free.popleft() if self.free else self.cache.evict())
        return True

    def release(self, seat: Seat) -> None:
        self.cache.release(seat.shared)
        self.free.extend(seat.pages[len(seat.shared) :])
        seat.pages = []
        seat.shared = []

    def share(self, seat: Seat, blocks: Sequence[Block]) -> None:
        """Have it use the cache's pages for its next blocks, in place of any of its own."""
        for block in blocks:
            place = slice(len(seat.shared), len(seat.shared) + 1)
            self.free.extend(page for page in seat.pages[place] if page != block.page)
            self.cache.hold(block)
            seat.pages[place] = [block.page]
            seat.shared.append(block)

    def file(self, seat: Seat) -> None:
        """Hand the cache the whole blocks that it has read of its prompt."""
        for index in range(len(seat.shared), min(seat.length // BLOCK, len(seat.contents))):
            after = seat.shared[-1] if index else seat.salt
            self.share(seat, [self.cache.file(after, seat.contents[index], seat.pages[index])])
