"""A program's pipeline, in which TMA loads the next blocks while warpgroups work on this one."""

import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Bool, Int32

from mtp_jax.ops.pallas.mosaic import Ref, plgpu, swizzled
from mtp_jax.ops.pallas.tuning import Tiling

_SHARED_BYTES = (227 << 10) - 768  # What a program may allocate, less what Mosaic adds itself.


class Stream(NamedTuple):
    """The block of `ref` that each step of a pipeline loads by TMA, for the tensor cores."""

    ref: Ref
    block: tuple[Any, ...]
    index_map: Callable[[Array], tuple[Any, ...]]

    @property
    def bytes_per_step(self) -> int:
        sizes = [getattr(size, "block_size", size) or 1 for size in self.block]
        return math.prod(sizes) * self.ref.dtype.itemsize


def can_specialise(interpret: bool) -> bool:
    """Whether a program may have several warpgroups that compute, and one that loads.

    In the interpreter a warpgroup that waits holds a thread of XLA's pool, so it would hang with
    fewer than three. The pool has a thread for each core, or for each device if there are more.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return not interpret or max(cores or 1, jax.device_count()) >= 3


def threads_for(tiling: Tiling) -> int:
    """The warpgroups that a kernel needs to run `run`."""
    return tiling.warpgroups + (tiling.warpgroups > 1)


def warpgroup(tiling: Tiling) -> Int32[Array, ""] | int:
    return lax.axis_index("thread") if tiling.warpgroups > 1 else 0


def is_loader(tiling: Tiling) -> Bool[Array, ""] | bool:
    """Whether this warpgroup starts the loads of `run`."""
    return warpgroup(tiling) == threads_for(tiling) - 1


def allocate(body: Callable[..., None], scratch: Sequence[Any], tiling: Tiling) -> None:
    """Run `body` with shared memory that all the warpgroups of a program see."""
    pl.run_scoped(body, *scratch, collective_axes="thread" if tiling.warpgroups > 1 else ())


def run(
    body: Callable[..., Any],
    steps: Int32[Array, ""] | int,
    streams: Sequence[Stream],
    tiling: Tiling,
    scratch: Any,
    compute: Callable[[Callable[[Any], Any]], None],
    loader_registers: int = 40,
) -> None:
    """Call `body(step, *blocks, carry)` for each step, while TMA loads the blocks of later steps.

    Each warpgroup that computes calls `compute` with a function from the first carry to the last.
    If there are several, another warpgroup does the loading, and gives them its other registers.
    The pipeline is no deeper than the shared memory beside `scratch` allows.
    """
    taken = sum(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in jax.tree.leaves(scratch))
    room = (_SHARED_BYTES - taken) // sum(stream.bytes_per_step for stream in streams)
    specs = [
        plgpu.BlockSpec(block, index, transforms=swizzled(block[-1], ref.dtype))
        for ref, block, index in streams
    ]
    how = {"grid": (steps,), "in_specs": specs, "max_concurrent_steps": min(tiling.stages, room)}
    refs = [stream.ref for stream in streams]
    if tiling.warpgroups == 1:
        compute(lambda carry: plgpu.emit_pipeline(body, init_carry=carry, **how)(*refs))
        return
    plgpu.emit_pipeline_warp_specialized(
        body,
        wg_axis="thread",
        num_compute_wgs=tiling.warpgroups,
        memory_registers=loader_registers,
        compute_context=compute,
        **how,
    )(*refs)
