"""A program's pipeline, in which the next blocks are loaded while warpgroups work on this one.

TMA loads them, and reads zeros beyond an array's edge. On a card without TMA, every block must lie
inside its array.
"""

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

from mtp_jax.ops.pallas import architecture
from mtp_jax.ops.pallas.mosaic import Ref, plgpu, swizzled
from mtp_jax.ops.pallas.tuning import Tiling

_MOSAIC_BYTES = 768  # The shared memory that Mosaic allocates for itself.


class Stream(NamedTuple):
    """The block of `ref` that each step of a pipeline loads for the tensor cores."""

    ref: Ref
    block: tuple[Any, ...]
    index_map: Callable[[Array], tuple[Any, ...]]

    @property
    def bytes_per_step(self) -> int:
        sizes = [getattr(size, "block_size", size) or 1 for size in self.block]
        return math.prod(sizes) * self.ref.dtype.itemsize


def shared_bytes() -> int:
    """The shared memory that a program may allocate."""
    return architecture.target().shared_bytes - _MOSAIC_BYTES


def can_specialise(interpret: bool) -> bool:
    """Whether a program may have several warpgroups that compute, and one that loads.

    In the interpreter a warpgroup that waits holds a thread of XLA's pool, so it would hang with
    fewer than three. The pool has a thread for each core, or for each device if there are more.
    """
    if not architecture.target().has_wgmma:  # Its operands take the registers that this would need.
        return False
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
    """Call `body(step, *blocks, carry)` for each step, while the blocks of later steps are loaded.

    Each warpgroup that computes calls `compute` with a function from the first carry to the last.
    If there are several, another warpgroup does the loading, and gives them its other registers.
    The pipeline is no deeper than the shared memory beside `scratch` allows.
    """
    taken = sum(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in jax.tree.leaves(scratch))
    room = (shared_bytes() - taken) // sum(stream.bytes_per_step for stream in streams)
    stages = max(min(tiling.stages, room), 1)  # If none fits, Mosaic says by how much.
    modes = plgpu.OOBFillMode
    edge = modes.ZEROS if architecture.target().has_tma else modes.PROMISE_IN_BOUNDS
    specs = [
        plgpu.BlockSpec(block, index, transforms=swizzled(block[-1], ref.dtype), oob_fill_mode=edge)
        for ref, block, index in streams
    ]
    how = {"grid": (steps,), "in_specs": specs, "max_concurrent_steps": stages}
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
