"""Random work for each operation, on which its forms are compared and timed.

Every case has ragged edges and padding rows, and NaN wherever nothing may be read.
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
from mtp_jax.ops.delta_chunk import DeltaBlocks, DeltaInputs
from mtp_jax.ops.storage import Fp8Weight, size_in_bytes, stored_dtype

_RUN = 1_000_003  # A prime. Longer arrays repeat a run this long, which is quick.


@dataclass(frozen=True)
class Case:
    operation: str
    about: str
    arrays: tuple[Any, ...]
    settings: tuple[Any, ...]  # The static arguments, which follow the arrays.
    live: Callable[[Any], list[np.ndarray]]  # The parts of a result that mean something.
    alone: tuple[Any, ...]  # The arrays for just one token or block of this work.
    place: tuple[int, ...]  # Where that one is in the last part of the result.
    tolerance: float  # As a share of the largest value. It covers what the forms round differently.
    traffic: int  # The fewest bytes that must move.
    finish: Callable[[Any], Any] = lambda result: result  # Forms what a result left as a sum.

    @property
    def exact(self) -> bool:
        return all(x.exact for x in self.settings if isinstance(x, Numerics))

    def __str__(self) -> str:
        float32 = any(x.exact for x in self.settings if isinstance(x, Numerics))
        return f"{self.operation}: {self.about}" + ", in float32" * float32


Recipe = Callable[[], Case]
"""A case is made only when its turn comes, since some are large."""


def noise(shape: tuple[int, ...], dtype: DTypeLike = np.float32, spread: float = 1) -> np.ndarray:
    size = math.prod(shape)
    run = np.random.default_rng(shape).normal(0, spread, min(size, _RUN)).astype(dtype)
    return np.resize(run, shape)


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
    stacks = matrix((experts, 2 * width, hidden), kind), matrix((experts, hidden, width), kind)
    for stack in stacks:
        jax.tree.leaves(stack)[-1][0] = np.nan
    stacks = jax.tree.map(_stored, stacks)
    chosen = np.argsort(noise((tokens, experts)))[:, :routed].astype(np.int32)
    x = noise((tokens, hidden))
    routing_weights = np.abs(noise(chosen.shape))
    live = chosen > 0
    return Case(
        "routed_experts",
        f"{tokens} tokens, {routed} of {experts} experts, {width} x {hidden} {kind}",
        (x, *stacks, chosen, routing_weights, live),
        (numerics,),
        live=lambda out: [out],
        alone=(x[-1:], *stacks, chosen[-1:], routing_weights[-1:], live[-1:]),
        place=(tokens - 1,),
        tolerance=1e-4 if numerics.exact else 4e-3,
        traffic=size_in_bytes(stacks) * len(np.unique(chosen[live])) // experts,
    )


def attention_case(
    context: int, window: int, shape: tuple[int, int, int], numerics: Numerics, first: int = 0
) -> Case:
    """`shape` is (query heads, KV heads, their width). A short request runs beside the long one."""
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
    pools[:, 0] = pools[:, tables[:, 0], :, :first] = np.nan
    for table, end in zip(tables, ends, strict=True):
        pools[:, table[end // BLOCK], :, end % BLOCK :] = np.nan
    q = noise((3, queries, heads, width), spread=2 / width**0.5)
    pages = Pages(*_stored(pools))
    lengths = (ends - starts).astype(np.int32)
    positions = starts[:, None] + np.arange(queries)
    skipped = 0 if numerics.prefill else window - 1
    lone = q[:1, skipped:], pages, tables[:1], starts[:1] + skipped, lengths[:1] - skipped
    return Case(
        "paged_attention",
        f"{lengths[0]} queries at {context} tokens, {heads} heads on {kv_heads} of {width}",
        (q, pages, tables, starts, lengths),
        (first, numerics),
        live=lambda out: [out[(first <= positions) & (positions < ends[:, None])]],
        alone=lone,
        place=(0, lengths[0] - 1) if not numerics.prefill else (0,),
        tolerance=1e-4 if numerics.exact else 2e-2,
        traffic=pools[:, :count].nbytes,
    )


def delta_prefill_case(count: int, shape: tuple[int, int, int, int], numerics: Numerics) -> Case:
    """`shape` is (key heads, value heads, their widths). One prompt goes on, around a new one."""
    key_heads, heads, key_dim, value_dim = shape
    slots, starts, lengths, snapshots = np.array(
        [(2, BLOCK, BLOCK, 4), (1, 0, 7, 0)]
        + [(2, (2 + at) * BLOCK, BLOCK - (at == count - 3), 0) for at in range(count - 2)]
        + [(0, 0, 0, 0)],
        np.int32,
    ).T
    tokens = (count + 1, BLOCK)
    live = np.arange(BLOCK) < lengths[:, None]
    q, k = noise((2, *tokens, key_heads, key_dim), spread=key_dim**-0.5)
    log_decay, beta = np.abs(noise((2, *tokens, heads)))
    arrays: Any = q, k, noise((*tokens, heads, value_dim)), log_decay / -20, np.tanh(beta)
    for array in arrays:
        array[~live] = np.nan
    recurrent_state = noise((5, heads, value_dim, key_dim))
    recurrent_state[:2] = recurrent_state[4] = np.nan
    work = DeltaBlocks(slots, starts, lengths, snapshots), DeltaInputs(*arrays)
    return Case(
        "delta_prefill",
        f"{count} blocks, {heads} heads of {value_dim} x {key_dim}",
        (recurrent_state, *work),
        (numerics,),
        live=lambda result: [result[0][1:], result[1][live]],
        alone=(recurrent_state, *jax.tree.map(lambda x: x[:1], work)),
        place=(0,),
        tolerance=1e-4 if numerics.exact else 1e-3,
        traffic=size_in_bytes(arrays) + arrays[2].nbytes + 4 * recurrent_state[0].nbytes,
    )


def matrix(shape: tuple[int, ...], kind: str) -> Any:
    """`kind` is a dtype's name."""
    if jnp.dtype(kind) != jnp.float8_e4m3fn:
        return noise(shape, jnp.dtype(kind), shape[-1] ** -0.5)
    grid = *shape[:-2], *(size // math.gcd(size, 128) for size in shape[-2:])
    scales = np.exp(noise(grid, spread=0.5)) / 32 / shape[-1] ** 0.5
    arrays: Any = _stored(noise(shape, jnp.float8_e4m3fn, 32)), scales
    return Fp8Weight(*arrays)


def _stored(array: np.ndarray) -> Any:
    return array.view(stored_dtype(array.dtype))
