"""Test cases for the prefill operations, on which their backends are compared and timed.

Every case has random values, ragged edges and padding rows, and NaN wherever nothing may be read.
A `kind` is the name of a weight format.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.attention import Pages
from mtp_jax.ops.delta_prefill import DeltaBlocks
from mtp_jax.ops.delta_rule import DeltaInputs
from mtp_jax.quant.registry import format_named
from mtp_jax.quant.storage import size_in_bytes, stored_dtype

_PERIOD = 1_000_003  # A prime. A longer array repeats this many draws, which is quicker.


@dataclass(frozen=True)
class Case:
    """The arguments of one call of an operation, and how to judge its result."""

    operation: str
    about: str
    arrays: tuple[Any, ...]
    settings: tuple[Any, ...]  # The static arguments, which follow the arrays.
    live: Callable[[Any], list[np.ndarray]]  # Selects the parts of a result that are not padding.
    alone: tuple[Any, ...]  # The arrays for just one token or block, to check batch invariance.
    place: tuple[int, ...]  # The index of that token or block in the last array of the result.
    tolerance: float  # For differences in rounding, as a fraction of the largest value.
    traffic: int  # The fewest bytes that the operation must read and write.
    finish: Callable[[Any], Any] = lambda result: result  # Adds up any partial sums in a result.

    @property
    def exact(self) -> bool:
        return all(numerics.exact for numerics in self._numerics)

    @property
    def _numerics(self) -> list[Numerics]:
        return [setting for setting in self.settings if isinstance(setting, Numerics)]

    def __str__(self) -> str:
        text = f"{self.operation}: {self.about}"
        return f"{text}, in float32" if self._numerics and self.exact else text


Recipe = Callable[[], Case]
"""Makes a case. Some cases are large, so each is made only when its turn comes."""


def noise(shape: tuple[int, ...], dtype: DTypeLike = np.float32, spread: float = 1) -> np.ndarray:
    """Normally distributed values, seeded by their shape."""
    count = min(math.prod(shape), _PERIOD)
    draws = np.random.default_rng(shape).normal(0, spread, count).astype(dtype)
    return np.resize(draws, shape)


def linear_case(tokens: int, shape: tuple[int, int], kind: str, numerics: Numerics) -> Case:
    x = noise((tokens, shape[1]))
    weight = matrix(shape, kind)
    return Case(
        "linear",
        f"{tokens} tokens, {shape[0]} x {shape[1]} {kind}",
        (x, weight),
        (numerics,),
        live=lambda out: [out],
        alone=(x[-1:], weight),
        place=(tokens - 1,),
        tolerance=1e-4,
        traffic=size_in_bytes(weight),
    )


def experts_case(
    tokens: int, routed: int, shape: tuple[int, int, int], kind: str, numerics: Numerics
) -> Case:
    """`shape` is (experts, hidden size, an expert's width). Only dead choices name expert 0."""
    experts, hidden, width = shape
    gate_up = _expert_stack((experts, 2 * width, hidden), kind)
    down = _expert_stack((experts, hidden, width), kind)
    chosen = np.argsort(noise((tokens, experts)))[:, :routed].astype(np.int32)
    x = noise((tokens, hidden))
    routing_weights = np.abs(noise(chosen.shape))
    live = chosen > 0
    return Case(
        "routed_experts",
        f"{tokens} tokens, {routed} of {experts} experts, {width} x {hidden} {kind}",
        (x, gate_up, down, chosen, routing_weights, live),
        (numerics,),
        live=lambda out: [out],
        alone=(x[-1:], gate_up, down, chosen[-1:], routing_weights[-1:], live[-1:]),
        place=(tokens - 1,),
        tolerance=1e-4 if numerics.exact else 4e-3,
        traffic=size_in_bytes([gate_up, down]) * len(np.unique(chosen[live])) // experts,
    )


def attention_case(
    context: int, window: int, shape: tuple[int, int, int], numerics: Numerics, first: int = 0
) -> Case:
    """A sequence of `context` tokens, a short one and a padding row, sharing one pool of pages.

    `shape` is (query heads, KV heads, their width).
    """
    heads, kv_heads, width = shape
    dtype = np.float32 if numerics.exact else jnp.bfloat16
    queries = BLOCK if numerics.prefill else window
    ends = np.array([context, window + first + 2, 0])
    starts = (ends - 1) // BLOCK * BLOCK if numerics.prefill else ends - window
    starts = np.maximum(starts, 0).astype(np.int32)
    count = -(-context // BLOCK)
    tables = np.zeros((3, count + 1), np.int32)
    tables[0, :count] = 2 + np.random.default_rng(0).permutation(count)
    tables[1, 0] = 1
    pools = noise((2, count + 2, kv_heads, BLOCK, width), dtype)
    pools[:, 0] = np.nan
    pools[:, tables[:, 0], :, :first] = np.nan
    for table, end in zip(tables, ends, strict=True):
        pools[:, table[end // BLOCK], :, end % BLOCK :] = np.nan
    q = noise((3, queries, heads, width), spread=2 / width**0.5)
    keys, values = _stored(pools)
    pages = Pages(keys, values)
    lengths = (ends - starts).astype(np.int32)
    positions = starts[:, None] + np.arange(queries)
    skipped = 0 if numerics.prefill else window - 1
    return Case(
        "paged_attention",
        f"{lengths[0]} queries at {context} tokens, {heads} heads on {kv_heads} of {width}",
        (q, pages, tables, starts, lengths),
        (first, numerics),
        live=lambda out: [out[(first <= positions) & (positions < ends[:, None])]],
        alone=(q[:1, skipped:], pages, tables[:1], starts[:1] + skipped, lengths[:1] - skipped),
        place=(0,) if numerics.prefill else (0, int(lengths[0]) - 1),
        tolerance=1e-4 if numerics.exact else 2e-2,
        traffic=pools[:, :count].nbytes,
    )


def delta_prefill_case(count: int, shape: tuple[int, int, int, int], numerics: Numerics) -> Case:
    """`count` blocks and a padding block: one prompt that continues, and a new one in between.

    `shape` is (key heads, value heads, key width, value width).
    """
    key_heads, heads, key_dim, value_dim = shape
    # Each block is (slot, start, length, snapshot).
    table = [(2, BLOCK, BLOCK, 4), (1, 0, 7, 0)]
    for index in range(2, count):
        length = BLOCK - 1 if index == count - 1 else BLOCK
        table.append((2, index * BLOCK, length, 0))
    table.append((0, 0, 0, 0))
    slots, starts, lengths, snapshots = np.array(table, np.int32).T
    blocks = DeltaBlocks(slots, starts, lengths, snapshots)
    tokens = (count + 1, BLOCK)
    live = np.arange(BLOCK) < lengths[:, None]
    q, k = noise((2, *tokens, key_heads, key_dim), spread=key_dim**-0.5)
    log_decay, beta = np.abs(noise((2, *tokens, heads)))
    v: Any = noise((*tokens, heads, value_dim))
    inputs = DeltaInputs(q, k, v, log_decay / -20, np.tanh(beta))
    for array in jax.tree.leaves(inputs):
        array[~live] = np.nan
    recurrent_state = noise((5, heads, value_dim, key_dim))
    recurrent_state[[0, 1, 4]] = np.nan
    first_block, first_inputs = jax.tree.map(lambda x: x[:1], (blocks, inputs))
    return Case(
        "delta_prefill",
        f"{count} blocks, {heads} heads of {value_dim} x {key_dim}",
        (recurrent_state, blocks, inputs),
        (numerics,),
        live=lambda result: [result[0][1:], result[1][live]],
        alone=(recurrent_state, first_block, first_inputs),
        place=(0,),
        tolerance=1e-4 if numerics.exact else 1e-3,
        traffic=size_in_bytes(inputs) + v.nbytes + 4 * recurrent_state[0].nbytes,
    )


def matrix(shape: tuple[int, ...], kind: str) -> Any:
    """A random weight in the format named `kind`."""
    return format_named(kind).example(shape, noise)


def _expert_stack(shape: tuple[int, int, int], kind: str) -> Any:
    """A random stack of experts, in which expert 0 has NaN for its values or its scales."""
    stack = matrix(shape, kind)
    for array in jax.tree.leaves(stack):
        if jnp.issubdtype(array.dtype, jnp.floating):
            array[0] = np.nan
    return jax.tree.map(_stored, stack)


def _stored(array: np.ndarray) -> Any:
    return array.view(stored_dtype(array.dtype))
