"""The pool of KV pages, which sequences share with the prefix cache."""

from collections import deque
from itertools import islice

from mtp_jax.engine.scheduler.prefix_cache import Block, PrefixCache
from mtp_jax.engine.scheduler.sequence import Sequence, page_table
from mtp_jax.limits import BLOCK, SCRATCH, pages_for


class PagePool:
    """A page is free, or belongs to one sequence, or belongs to the cache and is read-only."""

    def __init__(self, pages: int, cache: PrefixCache) -> None:
        self.free = deque(range(SCRATCH + 1, SCRATCH + 1 + pages))
        self.cache = cache

    @property
    def available(self) -> int:
        """The free pages, and the cached ones that no sequence is using."""
        return len(self.free) + len(self.cache.idle)

    def reserve(self, seq: Sequence, window: int, spare: int = 0) -> bool:
        """Give it pages for its tokens so far and `window` more, if that leaves `spare` pages."""
        tokens = max(seq.num_computed_tokens, seq.num_prefill_tokens) + seq.num_in_flight + window
        needed = pages_for(tokens) - len(seq.pages)
        if needed <= 0 and not spare:
            return True
        if needed + spare > self.available:
            return False
        for _ in range(needed):
            seq.pages.append(self.free.popleft() if self.free else self.cache.evict())
        return True

    def release(self, seq: Sequence) -> None:
        self.cache.release(seq.cached_blocks)
        self.free.extend(seq.pages[len(seq.cached_blocks) :])
        seq.pages = page_table()
        seq.cached_blocks = []

    def use_cached(self, seq: Sequence, blocks: list[Block]) -> None:
        """Point the sequence's next blocks at the cache's pages, freeing any that it had there."""
        for block in blocks:
            place = slice(len(seq.cached_blocks), len(seq.cached_blocks) + 1)
            self.free.extend(page for page in seq.pages[place] if page != block.page)
            self.cache.hold(block)
            seq.pages[place] = page_table([block.page])
            seq.cached_blocks.append(block)

    def cache_full_blocks(self, seq: Sequence) -> None:
        """Insert into the cache its full blocks that have been computed."""
        computed = min(seq.num_computed_tokens // BLOCK, len(seq.block_tokens))
        for index in range(len(seq.cached_blocks), computed):
            parent = seq.cached_blocks[-1] if index else seq.cache_salt
            block = self.cache.insert(parent, seq.block_tokens[index], seq.pages[index])
            self.use_cached(seq, [block])

    def lend(self, count: int) -> list[int]:
        """Pages to write while no sequence runs. They stay free, and the fewest are evicted."""
        while len(self.free) < count:
            self.free.append(self.cache.evict())
        return list(islice(self.free, count))

    def evict_idle(self) -> None:
        """Free every cached page that no sequence is using."""
        while self.cache.idle:
            self.free.append(self.cache.evict())
