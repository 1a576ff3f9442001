"""Runs given tokens through the engine's programs, and generates nothing.

`LLM.score`, `LLM.logits`, the oracle, dumps and training all read the model through this module.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.engine.batches import Blocks
from mtp_jax.engine.memory.capacity import Capacity
from mtp_jax.engine.programs import jitted
from mtp_jax.engine.programs.rows import DecodeBatch, PrefillBatch
from mtp_jax.engine.programs.setup import Setup
from mtp_jax.engine.programs.state import State
from mtp_jax.engine.runner import Runner
from mtp_jax.engine.scheduler.pages import PagePool
from mtp_jax.engine.scheduler.prefix_cache import PrefixCache
from mtp_jax.engine.scheduler.sequence import Sequence
from mtp_jax.limits import BLOCK, MAX_DRAFTS, SCRATCH, pages_for
from mtp_jax.model.network import Weights
from mtp_jax.text.frontend import Frontend

__all__ = ["Blocks", "Prefill", "Scorer", "Sequence"]

Prefill = Callable[[Blocks, PrefillBatch], Array]
"""Runs one step of blocks in place of the engine's prefill, and returns [N, L, H] hidden states."""
_BLOCKS_AT_ONCE = 16


class Scorer:
    """It hands out slots and pages itself, so nothing else may use the runner meanwhile.

    Given an idle engine's `pool`, it evicts from the prefix cache only for want of free pages.
    """

    def __init__(self, runner: Runner, frontend: Frontend, pool: PagePool | None = None) -> None:
        self._runner = runner
        self._pool = pool or PagePool(runner.capacity.pages, PrefixCache(snapshot_rows=()))
        self.frontend = frontend

    @property
    def setup(self) -> Setup:
        return self._runner.setup

    @property
    def weights(self) -> Weights:
        return self._runner.weights

    @property
    def capacity(self) -> Capacity:
        return self._runner.capacity

    @property
    def most_drafts(self) -> int:
        """The longest chain that `draft_chains` can make. It is 0 if there is no drafter."""
        drafter = self.setup.drafting.block_drafter
        return drafter.max_drafts if drafter else MAX_DRAFTS * self.setup.config.has_head

    @property
    def state(self) -> State:
        """The device's state as the last program left it. The next program invalidates it."""
        return self._runner.state

    def groups(self, token_lists: Iterable[list[int]]) -> Iterator[list[Sequence]]:
        """Give each list a slot and pages, in order, and as many at a time as fit.

        Each has room for one more decode window. A group's places go to the next group.
        """
        group: list[Sequence] = []
        used = 0
        for tokens in token_lists:
            pages = min(
                pages_for(len(tokens) + 1 + self.capacity.footprint.drafting.room),
                self.capacity.table_width,
            )
            if len(group) == self.capacity.slots or used + pages > self._pool.available:
                yield group
                group = []
                used = 0
            slot = SCRATCH + 1 + len(group)
            group.append(Sequence.placed(tokens, slot, self._pool.lend(used + pages)[used:]))
            used += pages
        if group:
            yield group

    def place(self, tokens: list[int]) -> Sequence:
        """A group of one."""
        return next(self.groups([tokens]))[0]

    def hidden_states(
        self,
        group: list[Sequence],
        firsts: Iterable[int],
        prefill: Prefill | None = None,
        advance: Callable[[int], None] | None = None,
    ) -> list[Float32[np.ndarray, "_ H"]]:
        """Each sequence's final hidden states, from its position in `firsts` to its end.

        Every step has the largest size, so that only one program is compiled. `advance` is told
        the number of tokens in each block that is done.
        """
        first = dict(zip(group, firsts, strict=True))
        kept: dict[Sequence, list[np.ndarray]] = {seq: [] for seq in group}
        for seq, start, hidden in self._prefill(group, self.capacity.blocks_per_step, prefill):
            kept[seq].append(hidden[max(first[seq] - start, 0) : len(seq.prompt) - start].copy())
            if advance:
                advance(min(len(seq.prompt) - start, BLOCK))
        return [np.concatenate(blocks) for blocks in kept.values()]

    def logprobs(self, token_lists: Iterable[list[int]]) -> Iterator[Float32[np.ndarray, " _"]]:
        """For each list in turn, every token's log-probability given the tokens before it.

        It is NaN for the first token, and wherever the logits are not finite. Logits exist for only
        one block at a time.
        """
        for group in self.groups(token_lists):
            results = {seq: np.full(len(seq.prompt), np.nan, np.float32) for seq in group}
            blocks = (
                (results[seq][start + 1 :], seq.prompt[start + 1 : start + 1 + BLOCK], hidden)
                for seq, start, hidden in self._prefill(group)
                if start + 1 < len(seq.prompt)
            )
            while some := list(islice(blocks, _BLOCKS_AT_ONCE)):
                self._fill_in(some)
            yield from results.values()

    def _fill_in(self, blocks: list[tuple[np.ndarray, list[int], np.ndarray]]) -> None:
        """Each block is where its results go, its tokens, and the hidden states before those."""
        hidden = np.zeros((_BLOCKS_AT_ONCE, *blocks[0][2].shape), np.float32)
        tokens = np.zeros((_BLOCKS_AT_ONCE, BLOCK), np.int32)
        for row, (_, ids, states) in enumerate(blocks):
            hidden[row], tokens[row, : len(ids)] = states, ids
        inputs = hidden, tokens, np.int32(len(blocks))
        logprobs = np.asarray(jitted.token_logprobs(self.setup, self.weights, *inputs))
        for row, (results, ids, _) in enumerate(blocks):
            results[: len(ids)] = logprobs[row, : len(ids)]

    def logits(self, tokens: list[int]) -> Float32[np.ndarray, "T vocab"]:
        """Row t scores the token after `tokens[t]`."""
        result = np.empty((len(tokens), self.setup.config.vocab_size), np.float32)
        for _, start, hidden in self._prefill([self.place(tokens)]):
            rows = result[start : start + BLOCK]
            rows[:] = np.asarray(jitted.block_logits(self.setup, self.weights, hidden))[: len(rows)]
        return result

    def draft_logits(self, tokens: list[int], depth: int) -> Float32[np.ndarray, "depth vocab"]:
        """The drafter's greedy chain when the last of `tokens` has just been emitted."""
        seq = self.place(tokens[:-1])
        for _, start, hidden in self._prefill([seq]):
            previous = hidden[min(len(seq.prompt) - start, BLOCK) - 1]
        last = np.array(tokens[-1:], np.int32)
        chain = self.draft_chains([seq], np.zeros(1, np.int32), last, previous[None], depth)
        return np.stack([np.asarray(logits)[0] for logits in chain])

    def draft_chains(
        self,
        group: list[Sequence],
        offsets: Int32[np.ndarray, " B"],
        tokens: Int32[np.ndarray, " B"],
        previous: Float32[np.ndarray, "B H"],
        depth: int,
    ) -> Iterator[Float32[Array, "B vocab"]]:
        """The logits at each depth of a greedy chain, for a group that was prefilled.

        They are those of the block drafter if there is one, and otherwise the MTP head's.
        Row i drafts after `tokens[i]`, which stands `offsets[i]` positions past its sequence's
        end (0 or fewer) and follows the hidden state `previous[i]`. Rows beyond the group are
        padding. The chain overwrites the drafter's KV entries from that position on.
        """
        if self.setup.drafting.block_drafter:
            batch = self._runner.decode_batch(group, depth, {}, len(tokens))
            yield from self.run(jitted.greedy_block_drafts, batch, offsets, tokens, previous)
            return
        batch = self.decode_batch(group, size=len(tokens))
        for link in range(depth):
            hidden, logits = self.run(jitted.head_step, batch, offsets + link, tokens, previous)
            yield logits
            previous = np.asarray(hidden)
            tokens = np.asarray(logits.argmax(1))

    def run(self, program: Callable[..., tuple[State, Any]], *inputs: Any) -> Any:
        """Run a program made by `jitted.program(..., stateful=True)`, and return its result."""
        return self._runner.run(program, *inputs)

    def prefill_batch(self, blocks: Blocks, size: int) -> PrefillBatch:
        """The input of a program that prefills these blocks, padded to `size`."""
        return self._runner.prefill_batch(blocks, (), size)

    def decode_batch(self, group: list[Sequence], size: int) -> DecodeBatch:
        """The input of a program that decodes the group with no drafts, padded to `size`."""
        return self._runner.decode_batch(group, 0, {}, size)

    def _prefill(
        self, group: list[Sequence], size: int = 0, prefill: Prefill | None = None
    ) -> Iterator[tuple[Sequence, int, Float32[np.ndarray, "L H"]]]:
        """Each block's sequence, start and hidden states. With no `size`, steps take buckets."""
        blocks = [(seq, start) for seq in group for start in range(0, len(seq.prompt), BLOCK)]
        per_step = self.capacity.blocks_per_step
        for at in range(0, len(blocks), per_step):
            step = blocks[at : at + per_step]
            if prefill is None:
                _, hidden = self._runner.prefill(step, size=size)
            else:
                hidden = prefill(step, self.prefill_batch(step, size))
            for (seq, start), rows in zip(step, jax.device_get(hidden), strict=False):
                yield seq, start, rows
