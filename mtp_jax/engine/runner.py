"""The device's side of the engine: it holds the weights and the state, and pads each step."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice, product
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.engine.memory.capacity import Capacity, bucket, buckets
from mtp_jax.engine.programs import jitted
from mtp_jax.engine.programs.decode import DecodeBatch, Decoded
from mtp_jax.engine.programs.prefill import PrefillBatch
from mtp_jax.engine.programs.state import Setup, State
from mtp_jax.engine.scheduler.sequence import Seat
from mtp_jax.limits import BLOCK, SCRATCH, pages_for
from mtp_jax.model.network import Weights
from mtp_jax.ops.logprobs import Scores
from mtp_jax.sampling.logits import Sampler

_MOST_COMPILERS = 8  # Each takes a few GB of host memory for a large model.


class Runner:
    def __init__(self, setup: Setup, weights: Weights, capacity: Capacity) -> None:
        self.setup = setup
        self.weights = weights
        self.capacity = capacity
        self._state: State | None = None
        self._least_rows = 1
        self._least_blocks = 1
        self._stale: set[str] = set()  # Weights that an update broke off before it had replaced.

    def replace_weights(self, paths: Iterable[str], new: Iterable[tuple[str, Any]]) -> None:
        """One at a time, since a device has no room for two sets."""
        self._stale.update(paths)
        for path, weight in new:
            self.weights[path] = weight
            self._stale.discard(path)

    @property
    def state(self) -> State:
        if self._state is None:
            self._state = jitted.new_state(self.setup, *self.capacity.rows)
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        self._state = state

    def reset(self) -> None:
        """Forget the state, which an interrupted call may have donated and not got back."""
        self._state = None

    @contextmanager
    def padded(self, rows: int | None = None, blocks: int | None = None) -> Iterator[None]:
        """Pad decodes to `rows` and prefills to `blocks`, by default the most that there can be.

        The smaller programs then need not be compiled.
        """
        before = self._least_rows, self._least_blocks
        self._least_rows = rows or self.capacity.slots
        self._least_blocks = blocks or self.capacity.blocks_per_step
        try:
            yield
        finally:
            self._least_rows, self._least_blocks = before

    def run(self, program: Callable[..., tuple[State, Any]], *inputs: Any) -> Any:
        if self._stale:
            raise RuntimeError("update_weights broke off, leaving a mix; call it again")
        self.state, result = program(self.setup, self.weights, self.state, *inputs)
        return result

    def prefill(
        self, blocks: Sequence[tuple[Seat, int]], snapshots: Sequence[int] = (), size: int = 0
    ) -> tuple[Scores, Float32[Array, "N L H"]]:
        """Like `decode`, it returns before the device has finished."""
        return self.run(jitted.prefill, self.prefill_batch(blocks, snapshots, size))

    def prefill_batch(
        self, blocks: Sequence[tuple[Seat, int]], snapshots: Sequence[int], size: int
    ) -> PrefillBatch:
        """Blocks, each given by its start, padded to `size` or else to their bucket."""
        size = size or self.prefill_size(len(blocks))
        tokens = np.zeros((size, BLOCK), np.int32)
        last = np.zeros(size, bool)
        starts, lengths, saves = np.zeros((3, size), np.int32)
        saves[: len(snapshots)] = snapshots
        for row, (seat, start) in enumerate(blocks):
            block = seat.prompt[start : start + BLOCK]
            tokens[row, : len(block)] = block
            starts[row] = start
            lengths[row] = len(block)
            last[row] = start + BLOCK >= len(seat.prompt)
        places = self._places([seat for seat, _ in blocks], size)
        arrays: Any = tokens, *places, starts, lengths, last, saves
        return PrefillBatch(*arrays)

    def decode(self, batch: DecodeBatch) -> Decoded:
        return self.run(jitted.decode, batch)

    def decode_size(self, count: int) -> int:
        return bucket(max(count, self._least_rows), self.capacity.slots)

    def prefill_size(self, count: int) -> int:
        return bucket(max(count, self._least_blocks), self.capacity.blocks_per_step)

    def decode_batch(
        self, seats: Sequence[Seat], k: int, scripts: Mapping[int, Sequence[int]], size: int = 0
    ) -> DecodeBatch:
        """`scripts` holds, by row, drafts that replace the head's."""
        size = size or self.decode_size(len(seats))
        script = np.zeros((size, k), np.int32)
        scripted = np.zeros(size, bool)
        for row, drafts in scripts.items():
            script[row] = drafts
            scripted[row] = True
        arrays: Any = *self._places(seats, size), script, scripted
        return DecodeBatch(*arrays)

    def score_block(self, hidden: Float32[np.ndarray, "L H"], tokens: Sequence[int]) -> Scores:
        """How likely each of `tokens` is after the hidden state in its row."""
        padded = np.zeros(BLOCK, np.int32)
        padded[: len(tokens)] = tokens
        return jax.device_get(jitted.block_scores(self.setup, self.weights, hidden, padded))

    def start(self, seat: Seat, sampler: Sampler) -> None:
        slots = self.state.slots
        sampler = jitted.put(slots.sampler, seat.slot, sampler)
        self.state = State(slots.replace(sampler=sampler), self.state.pages)

    def restore(self, seat: Seat, snapshot: int) -> None:
        slots = self.state.slots
        held = jitted.put(slots.recurrence, seat.slot, jitted.take(slots.recurrence, snapshot))
        self.state = State(slots.replace(**held), self.state.pages)

    def swap_out(self, seat: Seat) -> None:
        """Copy to the host. Recomputing by prefill would round otherwise than decode did."""
        pages = [
            jax.device_get(jitted.take(self.state.pages, page))
            for page in seat.pages[: pages_for(seat.length + seat.unread)]
        ]
        seat.swapped = jax.device_get(jitted.take(self.state.slots, seat.slot)), pages

    def swap_in(self, seat: Seat) -> None:
        slot, saved = seat.swapped
        seat.swapped = None
        pages = self.state.pages
        for page, contents in islice(zip(seat.pages, saved, strict=False), len(seat.shared), None):
            pages = jitted.put(pages, page, contents)
        self.state = State(jitted.put(self.state.slots, seat.slot, slot), pages)

    def compile(self, prefills: Iterable[int], decodes: Iterable[tuple[int, int]]) -> None:
        """Compile these programs side by side, and run each once on padding alone.

        A prefill is given by its blocks, and a decode by its rows and its number of drafts.
        """
        calls: list[tuple[Any, Any]] = [
            (jitted.prefill, self.prefill_batch([], (), size)) for size in prefills
        ]
        calls += [(jitted.decode, self.decode_batch([], k, {}, size)) for size, k in decodes]
        lowered = (one.lower(self.setup, self.weights, self.state, batch) for one, batch in calls)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_COMPILERS)) as pool:
            list(pool.map(lambda program: program.compile(), lowered))
        for call in calls:
            self.run(*call)

    def warm_up(self, ks: Sequence[int], sampler: Sampler) -> None:
        """Compile every program that a request can need."""
        decodes = product(buckets(self.capacity.slots), ks)
        self.compile(buckets(self.capacity.blocks_per_step), decodes)
        self.score_block(np.zeros((BLOCK, self.setup.config.hidden_size), np.float32), [])
        scratch = Seat([])
        scratch.length = 1
        scratch.pages = [SCRATCH]
        self.start(scratch, sampler)
        self.restore(scratch, SCRATCH)
        self.swap_out(scratch)
        self.swap_in(scratch)

    def warm_up_decoding(self, k: int, most: int) -> None:
        slots = self.capacity.slots
        for size in {self.decode_size(count + 1) for count in range(min(most, slots))}:
            self.decode(self.decode_batch([], k, {}, size))

    def _places(
        self, seats: Sequence[Seat], size: int
    ) -> tuple[Int32[np.ndarray, " rows"], Int32[np.ndarray, "rows M"]]:
        slots = np.full(size, SCRATCH, np.int32)
        tables = np.full((size, self.capacity.table_width), SCRATCH, np.int32)
        for row, seat in enumerate(seats):
            slots[row] = seat.slot
            tables[row, : len(seat.pages)] = seat.pages
        return slots, tables
