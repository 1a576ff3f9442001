"""The device's side of the engine: it holds the weights and the state, and pads each step."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from collections.abc import Sequence as GenericSequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32, UInt

from mtp_jax.engine import batches
from mtp_jax.engine.batches import MASK_BATCHES, Blocks, PlacedMasks
from mtp_jax.engine.compiler import Compiler, Program, Signature, padding_allowance
from mtp_jax.engine.memory.capacity import Capacity, bucket, buckets
from mtp_jax.engine.programs import jitted
from mtp_jax.engine.programs.decoded import PackedDecoded
from mtp_jax.engine.programs.rows import DecodeBatch, PrefillBatch
from mtp_jax.engine.programs.samplers import Samplers
from mtp_jax.engine.programs.setup import Setup
from mtp_jax.engine.programs.state import State
from mtp_jax.engine.scheduler.sequence import Sequence
from mtp_jax.engine.weights import WeightStore
from mtp_jax.limits import BLOCK, SCRATCH, pages_for
from mtp_jax.model.network import Weights
from mtp_jax.ops.logprobs import Scores
from mtp_jax.ops.selfcheck.native import cpu_kernels
from mtp_jax.sampling.logits import Sampler
from mtp_jax.sampling.masks import mask_of
from mtp_jax.sampling.params import SamplingParams


class Runner:
    """`build` is a thread that is building the C++ kernels, which `setup` assumes will work."""

    def __init__(
        self,
        setup: Setup,
        weight_store: WeightStore,
        capacity: Capacity,
        build: threading.Thread | None = None,
    ) -> None:
        self.weight_store = weight_store
        self.capacity = capacity
        self.borrows = True  # Whether a step may run in a larger program, to spare a compilation.
        self._assumed_setup = setup
        self._build = build
        self._programs = [jitted.programs_of(setup)]  # They stay loaded while they are held.
        self._compiler = self._new_compiler()
        self._state: State | None = None
        self._min_rows = 1
        self._min_blocks = 1

    @cached_property
    def setup(self) -> Setup:
        """The first use waits for the C++ kernels, if they are being built."""
        if self._build is None:
            return self._assumed_setup
        self._build.join()
        setup = replace(self._assumed_setup, kernels=cpu_kernels())
        self._programs.append(jitted.programs_of(setup))
        return setup

    @property
    def weights(self) -> Weights:
        return self.weight_store.arrays

    @property
    def state(self) -> State:
        if self._state is None:
            self._state = jitted.new_state(self._assumed_setup, *self.capacity.rows)
        return self._state

    def reset(self) -> None:
        """Forget the state, which an interrupted call may have donated and not got back."""
        self._state = None

    def close(self) -> None:
        self.reset()
        self.weight_store.clear()
        self._compiler.close()
        jitted.release(self._programs)

    def change_formats(self, capacity: Capacity) -> None:
        """Take a capacity that differs only in some weights' dtypes. Programs compile again."""
        old, new = self.capacity.footprint, capacity.footprint
        changed = [path for path in new.formats if new.formats[path] != old.formats[path]]
        self._compiler.close()
        self.capacity = capacity
        self._compiler = self._new_compiler()
        self.weight_store.change_dtypes(new.weights, changed, new.rough_path)

    def _new_compiler(self) -> Compiler:
        gpu = self._assumed_setup.kernels.gpu
        compiler = Compiler(padding_allowance(self.capacity.footprint, gpu))
        weakref.finalize(self, compiler.close)
        return compiler

    @contextmanager
    def padded(self, rows: int | None = None, blocks: int | None = None) -> Iterator[None]:
        """Pad decodes to `rows` and prefills to `blocks`, by default the most that there can be.

        The smaller programs then need not be compiled, and no larger one stands in.
        """
        before = self._min_rows, self._min_blocks, self.borrows
        self.borrows = False
        self._min_rows = rows or self.capacity.slots
        self._min_blocks = blocks or self.capacity.blocks_per_step
        try:
            yield
        finally:
            self._min_rows, self._min_blocks, self.borrows = before

    def run(self, program: Callable[..., tuple[State, Any]], *inputs: Any) -> Any:
        """Dispatch a program that replaces the state. This does not wait for the device."""
        self.weight_store.require_complete()
        self._state, result = program(self.setup, self.weights, self.state, *inputs)
        return result

    def prefill(
        self, blocks: Blocks, snapshots: GenericSequence[int] = (), size: int = 0
    ) -> tuple[Scores, Float32[Array, "N L H"]]:
        """The token after each block that ends a prompt, and every block's hidden states."""
        batch = self.prefill_batch(blocks, snapshots, size)
        return self._step(Program(len(batch.slots)), batch)

    def decode(self, batch: DecodeBatch) -> PackedDecoded:
        return self._step(Program(len(batch.words), batch.k), batch)

    def draft(self, seqs: GenericSequence[Sequence], k: int) -> Int32[np.ndarray, "B k"] | None:
        """Wait for the drafts of the next decode. None if that would mean waiting to compile."""
        program = Program(self.decode_size(len(seqs)), k, only_drafts=True)
        if self.borrows and not self._compiler.may_run_padded(program):
            return None
        program = program._replace(size=self._choose(program))
        if self._compiler.smallest_ready(program) != program:
            self._compile([program])  # A jitted function takes longer to call than its executable.
        return np.asarray(self._step(program, self.decode_batch(seqs, k, {}, program.size)))

    def put_masks(self, masks: PlacedMasks) -> None:
        slots = self.state.slots
        banned = slots.samplers.banned
        for rows in batches.mask_batches(masks):
            banned = jitted.put_masks(banned, rows)
        samplers = slots.samplers.replace(banned=banned)
        self._state = self.state.replace(slots=slots.replace(samplers=samplers))

    def prefill_size(self, count: int) -> int:
        """The size of the smallest program for a prefill of `count` blocks."""
        return bucket(max(count, self._min_blocks), self.capacity.blocks_per_step)

    def decode_size(self, count: int) -> int:
        """The size of the smallest program for a decode of `count` sequences."""
        return bucket(max(count, self._min_rows), self.capacity.slots)

    def choose_decode_size(self, count: int, k: int) -> int:
        """The padded size of the decode that is about to run."""
        return self._choose(Program(self.decode_size(count), k))

    def may_decode(self, size: int, k: int) -> bool:
        """False for a program that the background thread has yet to compile."""
        return not self.borrows or self._compiler.may_run(Program(size, k))

    def prefill_batch(
        self, blocks: Blocks, snapshots: GenericSequence[int], size: int
    ) -> PrefillBatch:
        """The batch is padded to `size`, or if that is 0 to a size that suits it."""
        size = size or self._choose(Program(self.prefill_size(len(blocks))))
        return batches.prefill_batch(blocks, snapshots, size, self.capacity.table_width)

    def decode_batch(
        self,
        seqs: GenericSequence[Sequence],
        k: int,
        scripts: Mapping[int, GenericSequence[int]],
        size: int = 0,
        drafted: bool = False,
    ) -> DecodeBatch:
        """`scripts` holds, by row, drafts that replace the drafter's."""
        size = size or self.choose_decode_size(len(seqs), k)
        return batches.decode_batch(seqs, k, scripts, size, self.capacity.table_width, drafted)

    def score_block(self, hidden: Float32[np.ndarray, "L H"], tokens: list[int]) -> Scores:
        """The log-probability of each of `tokens` after the hidden state in its row."""
        padded = np.zeros(BLOCK, np.int32)
        padded[: len(tokens)] = tokens
        return jax.device_get(jitted.block_scores(self.setup, self.weights, hidden, padded))

    def routes(self, seq: Sequence, start: int) -> UInt[np.ndarray, "tokens layers R"]:
        """The experts of the tokens that it has settled, from position `start`."""
        end = seq.num_settled_tokens
        pages = [jitted.take(self.state.routes, page) for page in seq.pages[: pages_for(end)]]
        return np.concatenate(jax.device_get(pages))[start:end]

    def start(self, slot: int, sampler: Sampler) -> None:
        slots = self.state.slots
        row = Samplers.row(sampler, slots.samplers.banned.shape[1])
        samplers = jitted.put(slots.samplers, slot, row)
        self._state = self.state.replace(slots=slots.replace(samplers=samplers))

    def restore(self, slot: int, snapshot: int) -> None:
        slots = self.state.slots
        saved = jitted.take(slots.recurrence, snapshot)
        recurrence = jitted.put(slots.recurrence, slot, saved)
        self._state = self.state.replace(slots=slots.with_recurrence(recurrence))

    def compile(self, programs: GenericSequence[Program]) -> None:
        """Compile these programs in parallel, and run each once on padding alone."""
        self._compile(programs)
        for program in programs:
            self._step(program, program.empty_batch(self.capacity.table_width))

    def lower(self, program: Program) -> jax.stages.Lowered:
        return self._signature(self.setup).lower(program)

    def expect(self, blocks: int, rows: int, k: int) -> list[Program]:
        """Compile in parallel what is lacking to prefill `blocks`, and then to decode `rows`.

        The steps before and after the batch is at its fullest can use the same programs. Only an
        engine's first prefill is foreseen, since the prefix cache may shorten a later one.
        Return the programs that were compiled.
        """
        if not self.borrows:
            return []
        programs = []
        if blocks and not self._compiler.smallest_ready(Program(1)):
            programs.append(Program(self.prefill_size(blocks)))
        if rows and not self._compiler.smallest_ready(Program(self.decode_size(rows), k)):
            programs.append(Program(self.decode_size(rows), k))
        if programs:
            self._compile(programs)
        return programs

    def warm_up(self, ks: GenericSequence[int]) -> None:
        """Compile every program that a request can need."""
        self.compile(self._every_program(ks))
        self._warm_up_helpers()

    def warm_up_in_background(self, ks: GenericSequence[int]) -> Future[None]:
        """Compile the largest prefill and the largest decode with `ks[0]`, and the rest later."""
        self.compile([Program(self.capacity.slots, ks[0]), Program(self.capacity.blocks_per_step)])
        self._warm_up_helpers()
        signature = self._signature(self.setup)
        return self._compiler.compile_in_background(signature, self._every_program(ks))

    def _choose(self, program: Program) -> int:
        return self._compiler.choose(program).size if self.borrows else program.size

    def _step(self, program: Program, batch: PrefillBatch | DecodeBatch) -> Any:
        result = self.run(self._compiler.runnable(program), batch)
        self._compiler.mark_ready(program)
        return result

    def _signature(self, setup: Setup) -> Signature:
        return Signature.of(setup, self.weights, self.state, self.capacity.table_width)

    def _compile(self, programs: GenericSequence[Program]) -> None:
        """Tracing needs no kernels, so it fills the wait for them. JAX caches what it traces."""
        self.weight_store.require_complete()
        for program in programs:
            if self._build and self._build.is_alive():
                self._signature(self._assumed_setup).lower(program)
        self._compiler.compile(self._signature(self.setup), programs)

    def _every_program(self, ks: GenericSequence[int]) -> list[Program]:
        prefills = [Program(size) for size in buckets(self.capacity.blocks_per_step)]
        decodes = [Program(size, k) for k in ks for size in buckets(self.capacity.slots)]
        drafts = [decode._replace(only_drafts=True) for decode in decodes if decode.k]
        return prefills + decodes + drafts

    def _warm_up_helpers(self) -> None:
        config = self.setup.config
        self.score_block(np.zeros((BLOCK, config.hidden_size), np.float32), [])
        self.start(SCRATCH, Sampler.of(SamplingParams(), 0, [], [], config.vocab_size, False))
        self.restore(SCRATCH, SCRATCH)
        for count in MASK_BATCHES:
            self.put_masks([(SCRATCH, 0, mask_of([], config.vocab_size))] * count)
