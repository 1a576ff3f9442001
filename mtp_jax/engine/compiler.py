"""Compiles the prefill and decode programs ahead of their use, and keeps those that are ready.

A program takes seconds to compile, and a step milliseconds to run. Padding changes no result, so
a step whose own size is not compiled can run in a larger program that is.
"""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax

from mtp_jax.engine import batches
from mtp_jax.engine.memory.footprint import Footprint
from mtp_jax.engine.programs import jitted
from mtp_jax.engine.programs.rows import DecodeBatch, PrefillBatch
from mtp_jax.engine.programs.setup import Setup
from mtp_jax.engine.programs.state import State
from mtp_jax.limits import BLOCK
from mtp_jax.model.network import Weights
from mtp_jax.utils.progress import progress_lines

Runnable = Callable[..., tuple[State, Any]]
"""Takes a setup, the weights, the state and a batch, as a jitted program does."""

_MAX_THREADS = 8  # Each takes a few GB of host memory for a large model.
# Roughly the work that could be done in the time of one compilation, in tokens times the bytes of
# weights that each is multiplied by.
_CPU_COMPILATION_WORK = 2e12
_GPU_COMPILATION_WORK = 4e15
_SWITCH_SECONDS = 1e-4


class Program(NamedTuple):
    """A decode of `size` sequences with `k` drafts, or with no `k` a prefill of `size` blocks."""

    size: int
    k: int | None = None
    only_drafts: bool = False  # The first part of a decode, for a step with constraints.

    @property
    def tokens(self) -> int:
        return self.size * (BLOCK if self.k is None else self.k + 1)

    @property
    def function(self) -> Any:
        """The jitted function, which compiles at its first call with each size."""
        if self.k is None:
            return jitted.prefill
        return jitted.draft if self.only_drafts else jitted.decode

    def empty_batch(self, table_width: int) -> PrefillBatch | DecodeBatch:
        """A batch of padding alone."""
        if self.k is None:
            return batches.prefill_batch([], (), self.size, table_width)
        return batches.decode_batch([], self.k, {}, self.size, table_width)


@dataclass(frozen=True)
class Signature:
    """What an engine's programs have in common. It holds no array, so any thread may use it."""

    setup: Setup
    weights: Any
    state: Any
    table_width: int

    @staticmethod
    def of(setup: Setup, weights: Weights, state: State, table_width: int) -> "Signature":
        weight_shapes, state_shapes = jax.tree.map(_abstract, (weights, state))
        return Signature(setup, weight_shapes, state_shapes, table_width)

    def lower(self, program: Program) -> jax.stages.Lowered:
        batch = program.empty_batch(self.table_width)
        return program.function.lower(self.setup, self.weights, self.state, batch)


def padding_allowance(footprint: Footprint, gpu: bool) -> float:
    """The number of tokens of padding that take about as long as a compilation."""
    work = _GPU_COMPILATION_WORK if gpu else _CPU_COMPILATION_WORK
    return work / footprint.step_bytes(batch=1, k=0, context=0)


class Compiler:
    """Its background thread only ever adds to the programs that are ready."""

    def __init__(self, allowance: float) -> None:
        self._allowance = allowance
        self._ready: dict[Program, Runnable] = {}
        self._padding: Counter[Program] = Counter()  # The tokens that the lack of each has added.
        self._background: Future[None] | None = None

    def runnable(self, program: Program) -> Runnable:
        return self._ready.get(program, program.function)

    def mark_ready(self, program: Program) -> None:
        """Note that a program has run, and so has been compiled one way or the other."""
        self._ready.setdefault(program, program.function)

    def smallest_ready(self, program: Program) -> Program | None:
        """The smallest program that is ready, and that can run a step in place of this one."""
        if program in self._ready:
            return program
        ready = self._ready.copy()  # The background thread may add to it.
        larger = [
            other for other in ready if other[1:] == program[1:] and other.size > program.size
        ]
        return min(larger, default=None)

    def choose(self, program: Program) -> Program:
        """The program to run for a step that fits this one. Call it once for each step.

        A larger one that is ready stands in, until the padding that this has added exceeds the
        allowance. With a background thread it stands in for as long as is needed.
        """
        ready = self.smallest_ready(program) or program
        self._padding[program] += ready.tokens - program.tokens
        if self._background is None and self._padding[program] > self._allowance:
            return program
        return ready

    def may_run(self, program: Program) -> bool:
        """With a background thread, no step may wait for a compilation."""
        return self._background is None or program in self._ready

    def may_run_padded(self, program: Program) -> bool:
        """The same if a larger program may stand in. A refusal brings its compilation forward."""
        if self._background is None or self.smallest_ready(program):
            return True
        self._padding[program] += program.tokens
        return False

    def compile(self, signature: Signature, programs: Iterable[Program]) -> None:
        """Compile those that are not ready. Each is traced while the ones before it compile."""
        missing = [program for program in programs if program not in self._ready]
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
        try:
            with progress_lines("Compiling", len(missing), shown=bool(missing)) as advance:
                jobs = [pool.submit(self._add, one, signature.lower(one)) for one in missing]
                for job in jobs:
                    job.result()
                    advance(1)
        finally:
            pool.shutdown(cancel_futures=True)

    def compile_in_background(
        self, signature: Signature, programs: Iterable[Program]
    ) -> Future[None]:
        """Compile them one at a time in a thread, which stops if the future is cancelled."""
        if self._background is None or self._background.done():
            self._background = Future()
            arguments = signature, list(programs), self._background
            # It is no daemon, because Python's exit can crash while a thread is inside XLA.
            threading.Thread(target=self._run_background, args=arguments, name="compiler").start()
        return self._background

    def close(self) -> None:
        if self._background:
            self._background.cancel()
        self._ready.clear()

    def _run_background(
        self, signature: Signature, programs: list[Program], outcome: Future[None]
    ) -> None:
        """The program whose lack has added the most padding always comes next."""
        report = partial(outcome.set_result, None)
        try:
            while missing := [program for program in programs if program not in self._ready]:
                if not threading.main_thread().is_alive():
                    outcome.cancel()
                if outcome.cancelled():
                    break
                program = max(missing, key=self._padding.__getitem__)
                with _sharing_the_gil():
                    lowered = signature.lower(program)
                self._add(program, lowered)
        except Exception as error:
            report = partial(outcome.set_exception, error)
        if outcome.set_running_or_notify_cancel():
            report()

    def _add(self, program: Program, lowered: jax.stages.Lowered) -> None:
        """The executable itself is kept, since JAX's caches may drop it before its first use."""
        executable = lowered.compile()
        self._ready[program] = lambda setup, *arguments: executable(*arguments)


def _abstract(array: Any) -> jax.ShapeDtypeStruct:
    """An array that is free to move gets no sharding, as `jax.jit` would give it none."""
    sharding = array.sharding if isinstance(array, jax.Array) and array.committed else None
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


@contextmanager
def _sharing_the_gil() -> Iterator[None]:
    """Tracing holds the GIL, and by default a step would wait 5 ms each time that it needed it."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
