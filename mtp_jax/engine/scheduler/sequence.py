"""One sequence of tokens, as the scheduler sees it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from mtp_jax.engine.scheduler.prefix_cache import Block
from mtp_jax.limits import BLOCK, SCRATCH


@dataclass(eq=False)
class Sequence:
    """The first three fields are its inputs. Only the scheduler package writes the others."""

    prompt: list[int]
    cache_salt: str | None = None  # Only prompts with the same salt share cached blocks.
    may_use_cache: bool = True  # False if the prompt is to be scored, and so must be computed.

    # Written by `Scheduler`.
    slot: int = field(default=SCRATCH, init=False)  # SCRATCH unless it is running.
    num_computed_tokens: int = field(default=0, init=False)
    num_in_flight: int = field(default=0, init=False)  # The most that pending steps may add.
    num_cached_tokens: int = field(default=0, init=False)  # Taken from the prefix cache.
    swapped_out: bool = field(default=False, init=False)  # Its state is in host memory.
    block_tokens: list[bytes] = field(default_factory=list, init=False)  # Of its full blocks.
    snapshot_after: set[int] = field(default_factory=set, init=False)  # Numbers of blocks.

    # Written by `PagePool`.
    pages: list[int] = field(default_factory=list, init=False)
    cached_blocks: list[Block] = field(default_factory=list, init=False)  # Own its first pages.

    @staticmethod
    def placed(tokens: list[int], slot: int, pages: Iterable[int]) -> "Sequence":
        """A sequence that is only scored. It has these places for life, and no scheduler."""
        seq = Sequence(tokens)
        seq.slot = slot
        seq.pages = list(pages)
        return seq

    @property
    def in_prefill(self) -> bool:
        return self.num_computed_tokens < len(self.prompt)

    @property
    def max_cached_blocks(self) -> int:
        """The prompt's last token is always computed, since prefill draws the first output."""
        return (len(self.prompt) - 1) // BLOCK if self.may_use_cache else 0
