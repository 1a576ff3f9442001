"""Decides which sequences hold slots and pages, and what the next step runs.

It only keeps accounts. The engine asks it for a plan, carries the plan out, and reports back.
"""

from collections import deque
from itertools import chain, islice, takewhile, zip_longest
from operator import eq
from typing import Generic

from mtp_jax.engine.scheduler.pages import PagePool
from mtp_jax.engine.scheduler.plan import Plan, Restore, S, Start
from mtp_jax.engine.scheduler.prefix_cache import PrefixCache, snapshot_points
from mtp_jax.limits import BLOCK, SCRATCH

_ANSWER_SNAPSHOTS = 2
"""How many an answer keeps. A next turn often lacks its last tokens, such as a stop string."""


class Scheduler(Generic[S]):
    """First come, first served. When pages run out, the youngest sequence is preempted.

    The pool must hold the longest sequence and one decode window, so that the oldest can always
    finish. With no snapshots there is no prefix cache.

    Without a `recurrent` state, a snapshot holds only what the drafter needs. That is small beside
    a page, so every block gets one, and a prompt can resume at any block.
    """

    def __init__(
        self, slots: int, pages: int, snapshots: int, blocks_per_step: int, recurrent: bool = True
    ) -> None:
        # Snapshots are further rows of the arrays that hold the slots' recurrent state.
        rows = range(SCRATCH + 1, SCRATCH + 1 + slots + snapshots)
        self.free_slots = deque(rows[:slots])
        self.cache = PrefixCache(rows[slots:])
        self.pool = PagePool(pages, self.cache)
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # Oldest first, and all older than any that wait.
        self._blocks_per_step = blocks_per_step
        self._recurrent = recurrent
        self._last_was_prefill = False
        self._plan: Plan[S] = Plan()  # The next one.
        # A follower waits until its leader has computed so many blocks of their common prefix.
        self._leaders: dict[S, tuple[S, int]] = {}

    def add(self, seq: S) -> None:
        self.waiting.append(seq)

    def remove(self, seq: S, failed: bool = False) -> None:
        """Forget a sequence that has finished or was aborted.

        If it `failed`, any of its blocks may hold NaN, so no later prompt may match them.
        """
        if seq.slot == SCRATCH:
            self.waiting.remove(seq)
        else:
            self._release(seq)
        if failed and seq.block_tokens:
            self.cache.forget(seq.cache_salt, seq.block_tokens[0])
        seq.block_tokens = []
        seq.answer_snapshots = []

    @property
    def may_preempt(self) -> bool:
        """False if the next plan admits none, and there is a page for each that runs."""
        return bool(self.waiting and self.free_slots) or self.pool.available < len(self.running)

    def schedule(self, window: int) -> Plan[S]:
        """Plan the next step, in which a sequence that decodes may write `window` positions."""
        self._wake_followers()
        while self.waiting and self.free_slots and self._admit(self.waiting[0], window):
            self.waiting.popleft()

        # Prefill and decode take turns, so that a long prompt does not stall those that decode.
        plan = self._plan
        if self._last_was_prefill or not self._next_blocks():
            plan.decoding = self._reserve_windows(window)
            self._claim_answer_snapshots(plan.decoding, window)
        if not plan.decoding:
            plan.blocks = self._next_blocks()
            plan.snapshots = self._claim_snapshots(plan.blocks)
        self._last_was_prefill = not plan.decoding
        self._plan = Plan()
        return plan

    def prefill_dispatched(self, plan: Plan[S]) -> None:
        """Later steps queue behind this one on the device, so they can use its blocks at once."""
        for seq, start in plan.blocks:
            if not seq.started:
                seq.started = True
                seq.num_cached_tokens = start
            seq.num_computed_tokens = min(start + BLOCK, seq.num_prefill_tokens)
        for (seq, start), row in zip(plan.blocks, plan.snapshots, strict=True):
            self.pool.cache_full_blocks(seq)
            if row != SCRATCH:
                self.cache.attach_snapshot(seq.cached_blocks[start // BLOCK], row)

    def decode_dispatched(self, plan: Plan[S], window: int) -> None:
        """Until its result is read, each sequence may have grown by the whole window."""
        for seq in plan.decoding:
            seq.num_in_flight += window

    def decode_finished(self, seqs: list[S], window: int) -> None:
        """The step's result has been read, and the tokens that stand are in their `token_ids`.

        The device may have accepted more, beyond the output's end. Those never reach the cache.
        """
        is_cached = self.cache.enabled
        for seq in seqs:
            seq.num_in_flight -= window
            if seq.slot != SCRATCH:  # Otherwise it was preempted meanwhile.
                seq.num_computed_tokens = computed = seq.num_settled_tokens
                if is_cached and computed // BLOCK > len(seq.cached_blocks):
                    self._cache_answer_block(seq)

    def preempt(self, seq: S) -> None:
        """Take a running sequence's slot and pages. It resumes before any that has yet to start.

        A step in flight still adds to its output. It then prefills its settled tokens again.
        """
        self._release(seq)
        seq.num_computed_tokens = 0
        self.waiting.appendleft(seq)
        self._plan.preemptions += 1

    def _admit(self, seq: S, window: int) -> bool:
        if seq.num_in_flight:
            return False
        seq.num_prefill_tokens = seq.num_settled_tokens
        if self.cache.enabled:
            seq.extend_block_tokens()
            latest = {len(seq.block_tokens) - back for back in range(_ANSWER_SNAPSHOTS)}
            seq.snapshot_after = snapshot_points(len(seq.prompt)) | latest
        self._take_cached_pages(seq)
        # Recomputing pays only if it can then stay, so there must be a page for each to grow into.
        spare = len(self.running) + 1 if seq.started and self.running else 0
        if not self.pool.reserve(seq, window, spare):
            self.pool.release(seq)
            return False
        seq.slot = self.free_slots.popleft()
        self._plan.transfers.append(Start(seq, seq.slot))
        self._skip_cached_prefix(seq)
        self._choose_leader(seq)
        self.running.append(seq)
        return True

    def _take_cached_pages(self, seq: S) -> None:
        """Use the cache's pages up to the last usable snapshot."""
        found = self.cache.match(seq.cache_salt, seq.block_tokens)
        saved = {count for count, block in enumerate(found, 1) if block.snapshot != SCRATCH}
        resumable = max((count for count in saved if count <= seq.max_cached_blocks), default=0)
        self.pool.use_cached(seq, found[len(seq.cached_blocks) : resumable])
        # Where two prompts have diverged, more are likely to, so a snapshot there will pay.
        seq.snapshot_after = (seq.snapshot_after | {len(found)}) - saved

    def _skip_cached_prefix(self, seq: S) -> None:
        self._take_cached_pages(seq)
        cached = len(seq.cached_blocks) * BLOCK
        if cached > seq.num_computed_tokens:
            snapshot = self.cache.use_snapshot(seq.cached_blocks[-1])
            self._plan.transfers.append(Restore(seq, seq.slot, snapshot))
            seq.num_computed_tokens = cached

    def _choose_leader(self, seq: S) -> None:
        """If an older sequence is about to compute the same blocks, wait for its snapshot."""
        longest = seq.num_computed_tokens // BLOCK
        wanted = seq.block_tokens[: seq.max_cached_blocks]
        leader = None
        for other in self.running:
            if other.cache_salt == seq.cache_salt and other.in_prefill:
                common = sum(takewhile(bool, map(eq, wanted, other.block_tokens)))
                if common > max(longest, other.num_computed_tokens // BLOCK):
                    leader = other
                    longest = common
        if leader is not None:
            self._leaders[seq] = leader, longest
            leader.snapshot_after.add(longest)

    def _wake_followers(self) -> None:
        for seq, (leader, blocks) in list(self._leaders.items()):
            if leader.slot == SCRATCH or leader.num_computed_tokens >= blocks * BLOCK:
                del self._leaders[seq]
                self._skip_cached_prefix(seq)

    def _next_blocks(self) -> list[tuple[S, int]]:
        """A block of each prompt in turn, so that a short one is not stuck behind a long one."""
        queues = []
        for seq in self.running:
            if seq.num_computed_tokens < seq.num_prefill_tokens and seq not in self._leaders:
                starts = range(seq.num_computed_tokens, seq.num_prefill_tokens, BLOCK)
                queues.append([(seq, start) for start in starts[: self._blocks_per_step]])
        if not queues:
            return []
        round_robin = filter(None, chain.from_iterable(zip_longest(*queues)))
        return list(islice(round_robin, self._blocks_per_step))

    def _claim_snapshots(self, blocks: list[tuple[S, int]]) -> list[int]:
        """Later blocks claim first, since they save more work if there are too few rows."""
        rows = [
            self.cache.claim_snapshot() if self._wants_snapshot(seq, start) else SCRATCH
            for seq, start in reversed(blocks)
        ]
        return rows[::-1]

    def _wants_snapshot(self, seq: S, start: int) -> bool:
        count = start // BLOCK + 1
        return count in seq.snapshot_after if self._recurrent else count <= len(seq.block_tokens)

    def _claim_answer_snapshots(self, decoding: list[S], window: int) -> None:
        """Claim a row for each sequence whose next window may reach the end of its block.

        The step that passes the end must know the row, so it is too late if one in flight may.
        """
        for seq in decoding:
            distance = BLOCK - seq.num_computed_tokens % BLOCK - seq.num_in_flight
            if 0 < distance <= window and seq.claimed_snapshot == SCRATCH:
                seq.claimed_snapshot = self.cache.claim_snapshot()

    def _cache_answer_block(self, seq: S) -> None:
        """Insert the block that its output has just completed, with the snapshot after it."""
        seq.extend_block_tokens()
        self.pool.cache_full_blocks(seq)
        if seq.claimed_snapshot == SCRATCH:
            return
        self.cache.attach_snapshot(seq.cached_blocks[-1], seq.claimed_snapshot)
        seq.claimed_snapshot = SCRATCH
        seq.answer_snapshots.append(seq.cached_blocks[-1])
        if self._recurrent and len(seq.answer_snapshots) > _ANSWER_SNAPSHOTS:
            self.cache.retire_snapshot(seq.answer_snapshots.pop(0))

    def _reserve_windows(self, window: int) -> list[S]:
        """The sequences that decode, once each has pages for its window."""
        decoding = []
        for seq in self.running:  # Preemption shortens the list only from its end.
            computed = seq.num_computed_tokens
            if computed < seq.num_prefill_tokens:
                continue
            if computed + seq.num_in_flight + window > BLOCK * len(seq.pages):
                while seq.slot != SCRATCH and not self.pool.reserve(seq, window):
                    self.preempt(self.running[-1])
            if seq.slot != SCRATCH:
                decoding.append(seq)
        return decoding

    def _release(self, seq: S) -> None:
        self.running.remove(seq)
        self._leaders.pop(seq, None)
        self.free_slots.append(seq.slot)
        self.pool.release(seq)
        self.cache.return_snapshot(seq.claimed_snapshot)
        seq.claimed_snapshot = SCRATCH
        seq.slot = SCRATCH
