"""Test cases for the operations that fuse little, on which their backends are compared and timed.

Every case has random values, ragged edges and padding rows, and NaN wherever nothing may be read.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.attention import FP8_BITS, Pages
from mtp_jax.ops.delta_rule import DeltaBlocks
from mtp_jax.ops.selfcheck import in_decode, inputs
from mtp_jax.ops.selfcheck.case import Case, Rerun, last_tokens
from mtp_jax.ops.selfcheck.inputs import (
    DeltaShape,
    Kind,
    layer_index,
    layered,
    matrix,
    noise,
    stacked,
)
from mtp_jax.quant.storage import size_in_bytes


def linear_case(
    tokens: int, shape: tuple[int, int], kind: Kind, numerics: Numerics, bare: bool = False
) -> Case:
    """A `bare` weight is in no stack, like the output matrix."""
    x = noise((tokens, shape[1]))
    own = matrix(shape, kind)
    weight = own if bare else layered(own)
    some = last_tokens(tokens)
    return Case(
        "linear",
        f"{tokens} tokens, {shape[0]} x {shape[1]} {kind}",
        (x, weight),
        (numerics,),
        live=lambda out: [out],
        rerun=Rerun.of_tokens(some, (x[some], weight)),
        tolerance=1e-4,
        traffic=size_in_bytes(own),
    )


def experts_case(
    tokens: int, routed: int, shape: tuple[int, int, int], kind: Kind, numerics: Numerics
) -> Case:
    """`shape` is (experts, hidden size, an expert's width). Only dead choices name expert 0."""
    experts, hidden, width = shape
    own = [_experts((experts, 2 * width, hidden), kind), _experts((experts, hidden, width), kind)]
    gate_up, down = map(layered, own)
    chosen = np.argsort(noise((tokens, experts)))[:, :routed].astype(np.int32)
    x = noise((tokens, hidden))
    routing_weights = np.abs(noise(chosen.shape))
    live = chosen > 0
    some = last_tokens(tokens)
    fewer = x[some], gate_up, down, chosen[some], routing_weights[some], live[some]
    return Case(
        "routed_experts",
        f"{tokens} tokens, {routed} of {experts} experts, {width} x {hidden} {kind}",
        (x, gate_up, down, chosen, routing_weights, live),
        (numerics,),
        live=lambda out: [out],
        rerun=Rerun.of_tokens(some, fewer),
        tolerance=1e-4 if numerics.exact else 4e-3,
        traffic=size_in_bytes(own) * len(np.unique(chosen[live])) // experts,
    )


def attention_case(
    context: int,
    window: int,
    shape: tuple[int, int, int],
    numerics: Numerics,
    first: int = 0,
    fp8: bool = False,
) -> Case:
    """A sequence of `context` tokens, a short one and a padding row, sharing one pool of pages.

    `shape` is (query heads, KV heads, their width). A `window` of 64 makes it a prefill, in which
    the long sequence has a row for each of its last two blocks, with the short one's in between.
    """
    heads, kv_heads, width = shape
    count = -(-context // BLOCK)
    # Each row is (sequence, start, end).
    if window == BLOCK:
        last = (count - 1) * BLOCK
        rows = [(0, max(last - BLOCK, 0), last or context), (1, 0, first + 5)]
        rows += [(0, last, context)] if last else []
    else:
        rows = [(0, context - window, context), (1, first + 2, first + 2 + window)]
    sequences, starts, ends = np.array([*rows, (2, 0, 0)], np.int32).T
    tables = np.zeros((3, count + 1), np.int32)
    tables[0, :count] = 2 + np.random.default_rng(0).permutation(count)
    tables[1, 0] = 1
    dtype = np.float32 if numerics.exact else jnp.bfloat16
    pools = noise((2, count + 2, kv_heads, BLOCK, width), jnp.float8_e4m3fn if fp8 else dtype)
    pools[:, 0] = np.nan
    pools[:, tables[:, 0], :, :first] = np.nan
    for table, end in zip(tables[:2], (context, ends[1]), strict=True):
        pools[:, table[end // BLOCK], :, end % BLOCK :] = np.nan
    pages = Pages(*(stacked(pool.view(FP8_BITS) if fp8 else pool) for pool in pools))
    tables = tables[sequences]
    q = noise((len(starts), window, heads, width), spread=2 / width**0.5)
    lengths = ends - starts
    positions = starts[:, None] + np.arange(window)
    layer = layer_index()
    query = slice(1), slice(lengths[0] - 1, lengths[0])
    alone = q[query], pages, layer, tables[:1], ends[:1] - 1, np.ones(1, np.int32)
    cached = ", cached in FP8" if fp8 else ""
    queries = lengths[sequences == 0].sum()
    return Case(
        "paged_attention",
        f"{queries} queries at {context} tokens, {heads} heads on {kv_heads} of {width}{cached}",
        (q, pages, layer, tables, starts.copy(), lengths),
        (first, numerics),
        live=lambda out: [out[(first <= positions) & (positions < ends[:, None])]],
        rerun=Rerun(alone, lambda out: [out[query]]),
        tolerance=1e-4 if numerics.exact else 2e-2,
        traffic=pools[:, :count].nbytes,
    )


def delta_prefill_case(count: int, shape: DeltaShape, numerics: Numerics, taps: int = 4) -> Case:
    """`count` blocks and a padding block: one prompt that continues, and a new one in between."""
    _, heads, key_dim, value_dim = shape
    # Each block is (slot, start, length, snapshot).
    table = [(2, BLOCK, BLOCK, 4), (1, 0, 7, 0)]
    for index in range(2, count):
        length = BLOCK - 1 if index == count - 1 else BLOCK
        table.append((2, index * BLOCK, length, 0))
    table.append((0, 0, 0, 0))
    slots, starts, lengths, snapshots = np.array(table, np.int32).T
    continuing = [0, *range(2, count)]
    live = np.arange(BLOCK) < lengths[:, None]
    x: Any = inputs.delta_projections(count + 1, BLOCK, shape)
    for array in jax.tree.leaves(x):
        array[~live] = np.nan
    history = noise((count + 1, taps - 1, x.qkv.shape[2]))
    history[continuing[1:]] = x.qkv[continuing[:-1], BLOCK - taps + 1 :]
    history[1] = 0
    history[-1] = np.nan
    recurrent_state = noise((5, heads, value_dim, key_dim))
    recurrent_state[[0, 1, 4]] = np.nan
    blocks = DeltaBlocks(slots, starts, lengths, snapshots)
    gates = inputs.delta_gates(shape, taps, numerics)
    arrays = stacked(recurrent_state), layer_index(), blocks, history, gates, x
    return Case(
        "delta_prefill",
        f"{count} blocks, {heads} heads of {value_dim} x {key_dim}",
        arrays,
        (),
        live=lambda result: [*inputs.written_and_spared(result[0][1:]), result[1][live]],
        rerun=in_decode.delta_rerun(arrays, continuing, shape),
        tolerance=1e-4,
        traffic=size_in_bytes(x) + x.a.nbytes * value_dim + 4 * recurrent_state[0].nbytes,
    )


def _experts(shape: tuple[int, int, int], kind: Kind) -> Any:
    """One layer's random experts, of which expert 0 has NaN for its values or its scales."""
    experts = matrix(shape, kind)
    for array in jax.tree.leaves(experts):
        array[0].view(np.uint8).fill(0xFF)  # This is NaN in every type of float.
    return experts
