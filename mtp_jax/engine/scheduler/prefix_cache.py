"""The prefix cache's index: which pages and snapshots hold which blocks of tokens.

A block's keys and values are in a page. The recurrent layers have no such history, so a prompt can
resume only after a block that also has a snapshot, which is a copy of their state at that point.

Prefill and decode compute the same bits, so a block may be of a prompt, of an answer, or of both.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from mtp_jax.limits import BLOCK, SCRATCH


@dataclass(eq=False)
class Block:
    """Its key is its parent block (or the salt) and its own tokens, so no hash can collide."""

    key: tuple["Block | str | None", bytes] = field(repr=False)
    page: int
    ref_count: int = 0
    snapshot: int = SCRATCH  # The row that holds the recurrent state after it, if any does.
    snapshot_users: int = 0  # Sequences that saved or restored a snapshot here, and still want it.


def snapshot_points(length: int) -> set[int]:
    """After how many blocks of a prompt to take snapshots.

    They are taken at its end, and 1, 2, 4, ... blocks before that. So a later prompt that diverges
    from this one d blocks before its end recomputes fewer than d of the blocks that they share.
    """
    last = (length - 1) // BLOCK
    earlier = {last - (1 << bit) for bit in range(last.bit_length())}
    return {length // BLOCK, last, *earlier} - {0}


class PrefixCache:
    """A sequence that holds a block holds all before it, so children are evicted before parents."""

    def __init__(self, snapshot_rows: Iterable[int]) -> None:
        self.free_snapshots = list(snapshot_rows)
        self.enabled = bool(self.free_snapshots)
        # Both of these keep the least recently used block first.
        self.idle: OrderedDict[Block, None] = OrderedDict()
        self.with_snapshot: OrderedDict[Block, None] = OrderedDict()
        self._blocks: dict[object, Block] = {}

    def match(self, salt: str | None, block_tokens: list[bytes]) -> list[Block]:
        """The longest run of cached blocks with which a prompt begins."""
        found: list[Block] = []
        for tokens in block_tokens:
            block = self._blocks.get((found[-1] if found else salt, tokens))
            if block is None:
                break
            found.append(block)
        return found

    def insert(self, parent: Block | str | None, tokens: bytes, page: int) -> Block:
        """The block with these tokens. It takes over `page`, unless it was cached already."""
        key = parent, tokens
        return self._blocks.setdefault(key, Block(key, page))

    def forget(self, salt: str | None, first_block: bytes) -> None:
        """Let nothing that begins with this block match again. It is evicted in its turn."""
        self._blocks.pop((salt, first_block), None)

    def hold(self, block: Block) -> None:
        block.ref_count += 1
        self.idle.pop(block, None)

    def release(self, blocks: list[Block]) -> None:
        for block in reversed(blocks):
            block.ref_count -= 1
            if not block.ref_count:
                self.idle[block] = None

    def evict(self) -> int:
        """Drop the least recently used idle block, and return its page."""
        block, _ = self.idle.popitem(last=False)
        if self._blocks.get(block.key) is block:
            del self._blocks[block.key]
        self._drop_snapshot(block)
        return block.page

    def claim_snapshot(self) -> int:
        """A row for a step to write, or the scratch row if all of them are claimed."""
        if self.with_snapshot and not self.free_snapshots:
            self._drop_snapshot(next(iter(self.with_snapshot)))
        return self.free_snapshots.pop() if self.free_snapshots else SCRATCH

    def return_snapshot(self, row: int) -> None:
        """Take back a claimed row. Whoever claims it next is queued behind any step that has it."""
        if row != SCRATCH:
            self.free_snapshots.append(row)

    def attach_snapshot(self, block: Block, row: int) -> None:
        self._drop_snapshot(block)
        block.snapshot = row
        block.snapshot_users += 1
        self.with_snapshot[block] = None

    def use_snapshot(self, block: Block) -> int:
        block.snapshot_users += 1
        self.with_snapshot.move_to_end(block)
        return block.snapshot

    def retire_snapshot(self, block: Block) -> None:
        """An answer has moved on from this snapshot. It goes, unless it has another user."""
        block.snapshot_users -= 1
        if not block.snapshot_users:
            self._drop_snapshot(block)

    def _drop_snapshot(self, block: Block) -> None:
        if block.snapshot != SCRATCH:
            del self.with_snapshot[block]
            self.free_snapshots.append(block.snapshot)
            block.snapshot = SCRATCH
