"""Test cases for the decode operations. They follow the conventions of `cases`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.delta_gates import DeltaGates, Projections
from mtp_jax.ops.delta_step import DeltaLog, DeltaRows, DeltaTail
from mtp_jax.ops.dense import Gated
from mtp_jax.ops.experts import Router
from mtp_jax.ops.residual import ExpertOutputs, LazyResidual, SplitK
from mtp_jax.ops.selfcheck.cases import Case, attention_case, experts_case, matrix, noise
from mtp_jax.quant.storage import size_in_bytes, unpack

_EPS = 1e-6


def _noise(*shape: int, spread: float = 1) -> Any:
    """Untyped, because the pytrees are annotated with JAX's arrays and are filled with NumPy's."""
    return noise(shape, spread=spread)


def _tolerance(exact: bool) -> float:
    """Return the tolerance for a result that a kernel may round to bfloat16 unless `exact`."""
    return 1e-4 if exact else 5e-3


def add_norm_case(tokens: int, width: int, narrow: bool) -> Case:
    """The stream has one term of each kind: expert outputs, a gated split-K sum and a plain one."""
    rows = _noise(3 * tokens, width)
    rows[-1] = np.nan  # Indexing by the place -1 would read this row.
    places: Any = np.arange(3 * tokens, dtype=np.int32)[::-1].reshape(tokens, 3) - 1
    routing_weights = _noise(tokens, 3)
    partial_sums = _noise(2, tokens, width)
    gate = _noise(tokens, 1)
    plain = _noise(1, tokens, width)

    def stream(some: slice) -> LazyResidual:
        experts = ExpertOutputs(rows, places[some], routing_weights[some])
        gated = SplitK(partial_sums[:, some], gate[some])
        return LazyResidual((experts, gated, SplitK(plain[:, some])))

    weight = _noise(width, spread=0.3)
    about = f"{tokens} tokens of {width}"
    return Case(
        "add_norm",
        f"{about}, rounded" if narrow else about,
        (stream(slice(None)), weight),
        (_EPS, narrow),
        live=list,
        alone=(stream(slice(-1, None)), weight),
        place=(tokens - 1,),
        tolerance=_tolerance(not narrow),
        traffic=8 * tokens * width * 4,
        finish=list,
    )


def linears_case(
    tokens: int, inputs: int, widths: Sequence[int], kind: str, numerics: Numerics, gated: int = 0
) -> Case:
    """Make a weight for each of the `widths`, and a gate and up pair that is `gated` wide.

    A weight whose width is no multiple of 64 stays in bfloat16, as in the published checkpoints.
    """
    weights = [matrix((width, inputs), "bfloat16" if width % 64 else kind) for width in widths]
    if gated:
        up = matrix((gated, inputs), kind)
        gate = jax.tree.map(lambda x: x[::-1].copy(), up)
        weights.append(Gated(gate, up))
        widths = [*widths, gated, gated]
    x = _noise(tokens, inputs)
    return Case(
        "linears",
        f"{tokens} tokens, {' + '.join(map(str, widths))} x {inputs} {kind}",
        (x, tuple(weights)),
        (numerics,),
        live=list,
        alone=(x[-1:], tuple(weights)),
        place=(tokens - 1,),
        tolerance=_tolerance(numerics.exact or not gated),
        traffic=size_in_bytes(weights),
        finish=lambda results: [SplitK(parts).materialize() for parts in results],
    )


def shortlist_case(
    tokens: int, shape: tuple[int, int], kind: str, numerics: Numerics, whole: bool
) -> Case:
    """The draft vocabulary is about a quarter of the weight's rows."""
    x = _noise(tokens, shape[1])
    weight = matrix(shape, kind)
    outputs = shape[0] // 4 + 1
    needed = shape[0] if whole else outputs
    return Case(
        "shortlist_linear",
        f"{tokens} tokens, {needed} rows of {shape[0]} x {shape[1]} {kind}",
        (x, weight, np.bool_(whole)),
        (numerics, outputs),
        live=lambda out: [out],
        alone=(x[-1:], weight, np.bool_(True)),
        place=(tokens - 1,),
        tolerance=1e-4,
        traffic=size_in_bytes(weight) * needed // shape[0],
        finish=lambda out: out[:, :needed],
    )


def mixture_case(
    tokens: int, router: Router, shape: tuple[int, int, int], kind: str, numerics: Numerics
) -> Case:
    """Extend `experts_case` with routing, among three more experts that other devices hold.

    This device's experts start at id 2. The second token is padding, and the scores have ties.
    """
    routed = experts_case(tokens, router.count, shape, kind, numerics)
    x, gate_up, down = routed.arrays[:3]
    scores = np.round(_noise(tokens, shape[0] + 3) * 8) / 8
    live = np.arange(tokens) != 1
    scores[live, 2] = -9  # No live token chooses the expert whose weights are NaN.
    scores[-1, 3] = 9  # The token that also runs alone chooses one of this device's experts.
    return Case(
        "mixture",
        routed.about,
        (x, scores, live, np.int32(2), gate_up, down),
        (router, numerics),
        live=routed.live,
        alone=(x[-1:], scores[-1:], live[-1:], np.int32(2), gate_up, down),
        place=routed.place,
        tolerance=routed.tolerance,
        traffic=routed.traffic,
        finish=LazyResidual.materialize,
    )


def attention_step_case(
    context: int, window: int, shape: tuple[int, int, int], numerics: Numerics, first: int = 0
) -> Case:
    """Extend `attention_case`. The places that the windows will write start out as NaN."""
    paged = attention_case(context, window, shape, numerics, first)
    heads, kv_heads, width = shape
    _, pages, tables, starts, lengths = paged.arrays
    positions = starts[:2, None] + np.arange(window)
    written_pages = np.take_along_axis(tables[:2], positions // BLOCK, 1)
    written = written_pages, slice(None), positions % BLOCK
    for pool in (pages.keys, pages.values):
        pool[written] = pool[0, 0, 0]  # The scratch page holds NaN, in the pool's stored type.
    tokens = 3 * window
    angles = _noise(tokens, width // 8, spread=3)
    q_weight, k_weight = _noise(2, width, spread=0.3)
    k, v = _noise(2, tokens, kv_heads, width)
    x = Heads(_noise(tokens, heads, 2 * width), k, v)
    gates = AttentionGates(q_weight, k_weight, np.cos(angles), np.sin(angles), _EPS)
    lone_gates = gates.replace(cos=gates.cos[:1], sin=gates.sin[:1])
    lone_x = jax.tree.map(lambda y: y[:1], x)

    def live(result: Any) -> list[np.ndarray]:
        pools = jax.tree.leaves(result[0])
        stored = [np.asarray(unpack(jnp.asarray(pool[written])), np.float32) for pool in pools]
        return [*stored, result[1][: 2 * window]]

    return Case(
        "attention_step",
        paged.about,
        (pages, gates, x, tables, starts, lengths),
        (first, numerics),
        live=live,
        alone=(pages, lone_gates, lone_x, tables[:1], starts[:1], np.ones(1, np.int32)),
        place=(0,),
        tolerance=paged.tolerance,
        traffic=paged.traffic,
    )


def delta_step_case(
    batch: int, window: int, shape: tuple[int, int, int, int], numerics: Numerics, taps: int = 4
) -> Case:
    """`shape` is (key heads, value heads, key width, value width). Two rows are padding."""
    key_heads, heads, key_dim, value_dim = shape
    rows = batch + 2
    live = np.arange(rows) < batch
    channels = 2 * key_heads * key_dim + heads * value_dim
    slots: Any = (live * (batch - np.arange(rows))).astype(np.int32)
    pending = (slots + window - batch) % (window + 1)
    widths: Any = live * np.int32(window)
    recurrent_state = _noise(rows, heads, value_dim, key_dim)
    recurrent_state[0] = np.nan
    tail = _tail(rows, taps - 1, window + 1, shape)
    for array in jax.tree.leaves(tail.log):
        for slot, count in zip(slots, pending * live, strict=True):
            array[slot, count:] = np.nan
    conv_weight: Any = noise((taps, channels), np.float32 if numerics.exact else jnp.bfloat16)
    log_rate, dt_bias = _noise(2, heads) - 1
    gates = DeltaGates(conv_weight, log_rate, dt_bias, _noise(value_dim), key_dim, _EPS)
    qkv = _noise(rows, window, channels, spread=0.9)
    a, b = _noise(2, rows, window, heads)
    x = Projections(qkv, _noise(rows, window, heads, value_dim), a, b)
    lone_rows = DeltaRows(slots[:1], pending[:1], np.ones_like(widths[:1]))
    lone_x = jax.tree.map(lambda y: y[:1, :1], x)

    def live_parts(result: Any) -> list[np.ndarray]:
        state, log, out = result
        return [state[1:], *(y[:batch] for y in jax.tree.leaves((log, out)))]

    return Case(
        "delta_step",
        f"{batch} windows of {window}, {heads} heads of {value_dim} x {key_dim}",
        (recurrent_state, tail, DeltaRows(slots, pending, widths), gates, x),
        (numerics,),
        live=live_parts,
        alone=(recurrent_state, tail, lone_rows, gates, lone_x),
        place=(0, 0),
        tolerance=_tolerance(numerics.exact),
        traffic=2 * batch * recurrent_state[0].nbytes,
    )


def delta_keep_case(
    layers: int, batch: int, window: int, shape: tuple[int, int, int, int], taps: int = 4
) -> Case:
    """`shape` is as in `delta_step_case`. The rows keep different numbers of their tokens."""

    def for_each_layer(tail: DeltaTail) -> list[DeltaTail]:
        return [jax.tree.map(partial(np.add, layer), tail) for layer in range(layers)]

    tails = for_each_layer(_tail(batch + 1, taps - 1, window + 1, shape))
    windows = for_each_layer(_tail(batch + 2, window, window, shape))
    rows = np.arange(batch + 2, dtype=np.int32)
    slots = np.maximum(batch - rows, 0)
    kept = (rows % window + 1) * (rows < batch)
    return Case(
        "delta_keep",
        f"{layers} layers, {batch} windows of {window}",
        (tails, windows, slots, kept),
        (),
        live=lambda result: [x[1:] for x in jax.tree.leaves(result[0])],
        alone=(tails, *jax.tree.map(lambda x: x[:1], (windows, slots, kept))),
        place=(0,),
        tolerance=0,
        traffic=2 * size_in_bytes(windows),
        # The second part is the first row's slot, which is what running it alone must match.
        finish=lambda new_tails: (new_tails, new_tails[-1].qkv[batch:]),
    )


def _tail(rows: int, tokens: int, entries: int, shape: tuple[int, int, int, int]) -> DeltaTail:
    key_heads, heads, key_dim, value_dim = shape
    log = DeltaLog(
        decay=np.exp(-np.abs(_noise(rows, entries, heads, spread=0.1))),
        key=_noise(rows, entries, key_heads, key_dim, spread=key_dim**-0.5),
        update=_noise(rows, entries, heads, value_dim),
    )
    return DeltaTail(_noise(rows, tokens, 2 * key_heads * key_dim + heads * value_dim), log)
