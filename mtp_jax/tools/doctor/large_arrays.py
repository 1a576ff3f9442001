"""Checks that the kernels reach the far end of an array that a 32-bit offset cannot span.

A real model's stacks of experts, its KV pool and its recurrent state are that large. The check pads
a small case's array at the front, on the device, and requires the bits that the small case gives.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mtp_jax.limits import SCRATCH
from mtp_jax.ops import COMPILER_OPTIONS
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.selfcheck.case import Case, Recipe
from mtp_jax.ops.selfcheck.checks import bound, jitted
from mtp_jax.ops.selfcheck.inputs import LAYER
from mtp_jax.quant import Layered, LayerIndex
from mtp_jax.tools.doctor.result import Result, ok_or_failed

_ELEMENTS = 2**32  # Neither a signed nor an unsigned offset reaches beyond so many.


def compare_with_small(
    recipe: Recipe, kernels: Kernels, free_bytes: int, elements: int = _ELEMENTS
) -> Iterator[str | Result]:
    """Run a case of one of the operations in `_ENLARGERS`. This is a task for a worker process."""
    case = recipe()
    subject = f"{case}, after {elements:,} other elements"
    yield subject
    large = enlarged(case, kernels, elements).lower(*case.arrays).compile()
    needed = large.memory_analysis().temp_size_in_bytes
    if needed > 0.9 * free_bytes:
        detail = f"it needs {needed / 1e9:.1f} GB, and {free_bytes / 1e9:.1f} GB are free"
        yield Result("twin", subject, "skipped", detail)
        return
    small = jitted(case, kernels)
    far, near = (jax.device_get(run(*case.arrays)) for run in (large, small))
    passed = all(map(np.array_equal, case.live(far), case.live(near)))
    detail = f"{'the same bits as' if passed else 'other bits than'} in a small array"
    yield ok_or_failed("twin", subject, passed, detail)


def enlarged(case: Case, kernels: Kernels, elements: int = _ELEMENTS) -> Any:
    """Return a program that takes the case's arrays, and pads them for the operation."""
    run = _ENLARGERS[case.operation]
    return jax.jit(partial(run, bound(case, kernels), elements), compiler_options=COMPILER_OPTIONS)


def _in_large_stacks(operation: Callable[..., Any], elements: int, *arrays: Any) -> Any:
    def enlarge(weight: Layered) -> Layered:
        added = -(-elements // math.prod(weight.shape))
        stack = jax.tree.map(lambda x: _after(added, x[: LAYER + 1]), weight.stack)
        return Layered(stack, LayerIndex(weight.index.place + added))

    stream, weights, *rest = arrays
    weights = weights._replace(gate_up=enlarge(weights.gate_up), down=enlarge(weights.down))
    return operation(stream, weights, *rest)


def _in_large_pool(operation: Callable[..., Any], elements: int, *arrays: Any) -> Any:
    small, layer, gates, x, tables, starts, lengths = arrays
    pages = jax.tree.map(lambda pool: pool[:, : LAYER + 1], small)
    added = -(-elements // pages.keys[0].size)
    pages = jax.tree.map(partial(_after, added), pages)
    pages, out = operation(pages, layer, gates, x, tables + added, starts, lengths)
    return jax.tree.map(lambda y, pool: y.at[:, : LAYER + 1].set(pool[added:]), small, pages), out


def _prefill_in_large_state(operation: Callable[..., Any], elements: int, *arrays: Any) -> Any:
    state, layer, blocks, *rest = arrays
    added = -(-elements // state[0].size)
    state, out = operation(_after(added, state), layer, _moved(added, blocks), *rest)
    return state[added:], out


def _step_in_large_state(operation: Callable[..., Any], elements: int, *arrays: Any) -> Any:
    state, tail, windows, layer, rows, *rest = arrays
    added = -(-elements // state[0].size)
    state, tail = jax.tree.map(partial(_after, added), (state, tail))
    state, *others = operation(state, tail, windows, layer, _moved(added, rows), *rest)
    return state[added:], *others


def _moved(count: int, rows: Any) -> Any:
    """Point a prefill's or a decode's rows at the slots and snapshots that lie `count` further."""
    slots, snapshots = (jnp.where(x == SCRATCH, x, x + count) for x in (rows.slots, rows.snapshots))
    return rows.replace(slots=slots, snapshots=snapshots)


def _after(count: int, array: Array) -> Array:
    """Put `count` rows of zeros in front. The barrier keeps XLA from optimising them away."""
    padding = [(count, 0)] + [(0, 0)] * (array.ndim - 1)
    return lax.optimization_barrier(jnp.pad(array, padding))


_ENLARGERS = {
    "mixture": _in_large_stacks,
    "attention_step": _in_large_pool,
    "delta_prefill": _prefill_in_large_state,
    "delta_step": _step_in_large_state,
}
