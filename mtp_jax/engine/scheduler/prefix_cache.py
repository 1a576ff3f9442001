"""The prefix cache's index: which pages and snapshots hold which prompts' blocks. Plain Python.

Only blocks that prefill wrote whole are filed, since decode rounds differently. A prompt can resume
only after a block that has a snapshot, so its pages and its recurrent state always agree.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from mtp_jax.limits import BLOCK, SCRATCH


@dataclass(eq=False)
class Block:
    """Its key is the block before it, or else the salt, and its own tokens: no hash can collide."""

    key: tuple["Block | str | None", bytes] = field(repr=False)
    page: int
    users: int = 0
    snapshot: int = SCRATCH  # The row that holds the recurrent state after it, if any does.


def whole_blocks(prompt: Sequence[int]) -> list[bytes]:
    ends = range(BLOCK, len(prompt) + 1, BLOCK)
    return [array("i", prompt[end - BLOCK : end]).tobytes() for end in ends]


def worth_saving(length: int) -> set[int]:
    """After how many blocks of a prompt to take snapshots: densely only near its end.

    A later prompt that parts from this one d blocks before its end reads fewer than d again.
    """
    last = (length - 1) // BLOCK
    return {length // BLOCK, last, *(last - (1 << bit) for bit in range(last.bit_length()))} - {0}


class PrefixCache:
    """Whoever holds a block holds all before it, so a block is evicted before its parent is."""

    def __init__(self, snapshots: Iterable[int]) -> None:
        self.free_snapshots = list(snapshots)
        self.enabled = bool(self.free_snapshots)
        # Each of these has the least recently used first.
        self.idle: OrderedDict[Block, None] = OrderedDict()
        self.saved: OrderedDict[Block, None] = OrderedDict()
        self._blocks: dict[object, Block] = {}

    def match(self, salt: str | None, contents: Sequence[bytes]) -> list[Block]:
        found: list[Block] = []
        for tokens in contents:
            if not (block := self._blocks.get((found[-1] if found else salt, tokens))):
                break
            found.append(block)
        return found

    def file(self, after: Block | str | None, tokens: bytes, page: int) -> Block:
        """The block with these tokens. It takes over `page`, unless it was there already."""
        return self._blocks.setdefault((after, tokens), Block((after, tokens), page))

    def hold(self, block: Block) -> None:
        block.users += 1
        self.idle.pop(block, None)

    def release(self, blocks: Sequence[Block]) -> None:
        for block in reversed(blocks):
            block.users -= 1
            if not block.users:
                self.idle[block] = None

    def evict(self) -> int:
        """Give up the page of an idle block."""
        block, _ = self.idle.popitem(last=False)
        del self._blocks[block.key]
        self._drop_snapshot(block)
        return block.page

    def claim_snapshot(self) -> int:
        """A row for a step to write; the scratch one if that step has claimed them all."""
        if self.saved and not self.free_snapshots:
            self._drop_snapshot(next(iter(self.saved)))
        return self.free_snapshots.pop() if self.free_snapshots else SCRATCH

    def attach_snapshot(self, block: Block, row: int) -> None:
        self._drop_snapshot(block)
        block.snapshot = row
        self.saved[block] = None

    def use_snapshot(self, block: Block) -> int:
        self.saved.move_to_end(block)
        return block.snapshot

    def _drop_snapshot(self, block: Block) -> None:
        if block.snapshot != SCRATCH:
            del self.saved[block]
            self.free_snapshots.append(block.snapshot)
            block.snapshot = SCRATCH
