"""The device's side of the engine: it holds the weights and the state, and pads each step."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from collections.abc import Sequence as GenericSequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float32

from mtp_jax.engine import batches
from mtp_jax.engine.batches import Blocks
from mtp_jax.engine.memory.capacity import Capacity, bucket, buckets
from mtp_jax.engine.programs import jitted
from mtp_jax.engine.programs.decode import DecodeBatch, Decoded
from mtp_jax.engine.programs.prefill import PrefillBatch
from mtp_jax.engine.programs.state import Setup, State
from mtp_jax.engine.scheduler.sequence import Sequence
from mtp_jax.engine.weights import WeightStore
from mtp_jax.limits import BLOCK, SCRATCH
from mtp_jax.model.network import Weights
from mtp_jax.ops.logprobs import Scores
from mtp_jax.sampling.logits import Sampler
from mtp_jax.sampling.params import SamplingParams

_MAX_COMPILER_THREADS = 8  # Each takes a few GB of host memory for a large model.


class Runner:
    def __init__(self, setup: Setup, weight_store: WeightStore, capacity: Capacity) -> None:
        self.setup = setup
        self.weight_store = weight_store
        self.capacity = capacity
        self._state: State | None = None
        self._min_rows = 1
        self._min_blocks = 1

    @property
    def weights(self) -> Weights:
        return self.weight_store.arrays

    @property
    def state(self) -> State:
        if self._state is None:
            self._state = jitted.new_state(self.setup, *self.capacity.rows)
        return self._state

    def reset(self) -> None:
        """Forget the state, which an interrupted call may have donated and not got back."""
        self._state = None

    def close(self) -> None:
        self.reset()
        self.weights.clear()

    @contextmanager
    def padded(self, rows: int | None = None, blocks: int | None = None) -> Iterator[None]:
        """Pad decodes to `rows` and prefills to `blocks`, by default the most that there can be.

        The smaller programs then need not be compiled.
        """
        before = self._min_rows, self._min_blocks
        self._min_rows = rows or self.capacity.slots
        self._min_blocks = blocks or self.capacity.blocks_per_step
        try:
            yield
        finally:
            self._min_rows, self._min_blocks = before

    def run(self, program: Callable[..., tuple[State, Any]], *inputs: Any) -> Any:
        """Dispatch a program that replaces the state. This does not wait for the device."""
        if self.weight_store.stale:
            raise RuntimeError(
                "update_weights was interrupted and left a mix of old and new; call it again"
            )
        self._state, result = program(self.setup, self.weights, self.state, *inputs)
        return result

    def prefill(
        self, blocks: Blocks, snapshots: GenericSequence[int] = (), size: int = 0
    ) -> tuple[Scores, Float32[Array, "N L H"]]:
        """The token after each block that ends a prompt, and every block's hidden states."""
        return self.run(jitted.prefill, self.prefill_batch(blocks, snapshots, size))

    def decode(self, batch: DecodeBatch) -> Decoded:
        return self.run(jitted.decode, batch)

    def prefill_size(self, count: int) -> int:
        """The padded size of a prefill of `count` blocks."""
        return bucket(max(count, self._min_blocks), self.capacity.blocks_per_step)

    def decode_size(self, count: int) -> int:
        """The padded size of a decode of `count` sequences."""
        return bucket(max(count, self._min_rows), self.capacity.slots)

    def prefill_batch(
        self, blocks: Blocks, snapshots: GenericSequence[int], size: int
    ) -> PrefillBatch:
        """The batch is padded to `size`, or to its bucket if that is 0."""
        size = size or self.prefill_size(len(blocks))
        return batches.prefill_batch(blocks, snapshots, size, self.capacity.table_width)

    def decode_batch(
        self,
        seqs: GenericSequence[Sequence],
        k: int,
        scripts: Mapping[int, GenericSequence[int]],
        size: int = 0,
    ) -> DecodeBatch:
        """`scripts` holds, by row, drafts that replace the drafter's."""
        size = size or self.decode_size(len(seqs))
        return batches.decode_batch(seqs, k, scripts, size, self.capacity.table_width)

    def score_block(self, hidden: Float32[np.ndarray, "L H"], tokens: list[int]) -> Scores:
        """The log-probability of each of `tokens` after the hidden state in its row."""
        padded = np.zeros(BLOCK, np.int32)
        padded[: len(tokens)] = tokens
        return jax.device_get(jitted.block_scores(self.setup, self.weights, hidden, padded))

    def start(self, slot: int, sampler: Sampler) -> None:
        slots = self.state.slots
        samplers = jitted.put(slots.sampler, slot, sampler)
        self._state = State(slots.replace(sampler=samplers), self.state.pages)

    def restore(self, slot: int, snapshot: int) -> None:
        slots = self.state.slots
        saved = jitted.take(slots.recurrence, snapshot)
        recurrence = jitted.put(slots.recurrence, slot, saved)
        self._state = State(slots.replace(**recurrence), self.state.pages)

    def compile(self, prefills: Iterable[int], decodes: Iterable[tuple[int, int]]) -> None:
        """Compile these programs in parallel, and run each once on padding alone.

        A prefill is given by its blocks, and a decode by its rows and its number of drafts.
        """
        calls: list[tuple[Any, Any]] = [
            (jitted.prefill, self.prefill_batch([], (), size)) for size in prefills
        ]
        calls += [(jitted.decode, self.decode_batch([], k, {}, size)) for size, k in decodes]
        lowered = (self.lower(program, batch) for program, batch in calls)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_COMPILER_THREADS)) as pool:
            list(pool.map(lambda program: program.compile(), lowered))
        for program, batch in calls:
            self.run(program, batch)

    def lower(self, program: Any, batch: PrefillBatch | DecodeBatch) -> jax.stages.Lowered:
        return program.lower(self.setup, self.weights, self.state, batch)

    def warm_up(self, ks: Iterable[int]) -> None:
        """Compile every program that a request can need."""
        config = self.setup.config
        decodes = product(buckets(self.capacity.slots), ks)
        self.compile(buckets(self.capacity.blocks_per_step), decodes)
        self.score_block(np.zeros((BLOCK, config.hidden_size), np.float32), [])
        self.start(SCRATCH, Sampler.of(SamplingParams(), 0, [], [], config.vocab_size, False))
        self.restore(SCRATCH, SCRATCH)
