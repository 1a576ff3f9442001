"""One sequence of tokens, as the scheduler sees it."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from mtp_jax.engine.scheduler.prefix_cache import Block
from mtp_jax.limits import BLOCK, SCRATCH


def page_table(pages: Iterable[int] = ()) -> "array[int]":
    """Every step copies it into its batch, which for a list would take time for each page."""
    return array("i", pages)


@dataclass(eq=False)
class Sequence:
    """Its owner writes the first four fields. Only the scheduler package writes the others."""

    prompt: list[int]
    cache_salt: str | None = None  # Only sequences with the same salt share cached blocks.
    may_use_cache: bool = True  # False if the prompt is to be scored, and so must be computed.
    token_ids: list[int] = field(default_factory=list, init=False)  # The output so far.

    # Written by `Scheduler`.
    slot: int = field(default=SCRATCH, init=False)  # SCRATCH unless it is running.
    started: bool = field(default=False, init=False)  # Whether any step has been given it.
    num_prefill_tokens: int = field(init=False)  # More than the prompt's, after a preemption.
    num_computed_tokens: int = field(default=0, init=False)
    num_in_flight: int = field(default=0, init=False)  # The most that pending steps may add.
    num_cached_tokens: int = field(default=0, init=False)  # Those that its first step skipped.
    block_tokens: list[bytes] = field(default_factory=list, init=False)  # Of its full blocks.
    snapshot_after: set[int] = field(default_factory=set, init=False)  # Numbers of blocks.
    claimed_snapshot: int = field(default=SCRATCH, init=False)  # For the block that it decodes.
    answer_snapshots: list[Block] = field(default_factory=list, init=False)  # Oldest first.

    # Written by `PagePool`.
    pages: "array[int]" = field(default_factory=page_table, init=False)
    cached_blocks: list[Block] = field(default_factory=list, init=False)  # Own its first pages.

    def __post_init__(self) -> None:
        self.num_prefill_tokens = len(self.prompt)

    @staticmethod
    def placed(tokens: list[int], slot: int, pages: Iterable[int]) -> "Sequence":
        """A sequence that is only scored. It has these places for life, and no scheduler."""
        seq = Sequence(tokens)
        seq.slot = slot
        seq.pages = page_table(pages)
        return seq

    @property
    def in_prefill(self) -> bool:
        return self.num_computed_tokens < self.num_prefill_tokens

    @property
    def num_settled_tokens(self) -> int:
        """The prompt and all of the output but its last token, which begins the next window."""
        return len(self.prompt) + max(len(self.token_ids) - 1, 0)

    @property
    def max_cached_blocks(self) -> int:
        """A prefill always computes its last token, since that step readies the slot to decode."""
        if self.may_use_cache or self.token_ids:
            return (self.num_prefill_tokens - 1) // BLOCK
        return 0

    def tokens(self, start: int, end: int) -> list[int]:
        """The tokens at these positions, whether they are of the prompt or of the output."""
        offset = len(self.prompt)
        output = self.token_ids[max(start - offset, 0) : max(end - offset, 0)]
        return self.prompt[start:end] + output

    def extend_block_tokens(self) -> None:
        """Bring `block_tokens` up to the last full block of settled tokens."""
        for index in range(len(self.block_tokens), self.num_settled_tokens // BLOCK):
            tokens = self.tokens(index * BLOCK, (index + 1) * BLOCK)
            self.block_tokens.append(array("i", tokens).tobytes())
