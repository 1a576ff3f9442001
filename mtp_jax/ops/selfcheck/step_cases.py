"""Random work for the operations of a decoding layer, made as in `cases`."""

from collections.abc import Sequence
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
from mtp_jax.ops.storage import size_in_bytes, unpack

_EPS = 1e-6


def _tolerance(exact: bool) -> float:
    """For a result that a kernel may round to bfloat16."""
    return 1e-4 if exact else 5e-3


def add_norm_case(tokens: int, width: int, narrow: bool) -> Case:
    rows = noise((3 * tokens, width))
    places = np.arange(3 * tokens, dtype=np.int32)[::-1] - 1
    rows[-1] = np.nan
    picks: Any = places.reshape(tokens, 3), noise((tokens, 3))
    parts: Any = noise((2, tokens, width)), noise((tokens, 1)), noise((1, tokens, width))

    def stream(some: slice) -> LazyResidual:
        whole: Any = rows
        gated = SplitK(parts[0][:, some], parts[1][some])
        return LazyResidual(
            (ExpertOutputs(whole, picks[0][some], picks[1][some]), gated, SplitK(parts[2][:, some]))
        )

    weight = noise((width,), spread=0.3)
    return Case(
        "add_norm",
        f"{tokens} tokens of {width}" + ", rounded" * narrow,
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
    """Weights of those `widths`, the narrow ones in bfloat16; and a pair that is `gated` wide."""
    weights = [matrix((width, inputs), "bfloat16" if width % 64 else kind) for width in widths]
    if gated:
        up = matrix((gated, inputs), kind)
        weights.append(Gated(jax.tree.map(lambda x: x[::-1].copy(), up), up))
    x = noise((tokens, inputs))
    return Case(
        "linears",
        f"{tokens} tokens, {' + '.join(map(str, [*widths, *[gated] * 2 * bool(gated)]))} "
        f"x {inputs} {kind}",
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
    """The shortlist is about a quarter of the weight's rows."""
    x = noise((tokens, shape[1]))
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
    """As `experts_case`. The router knows three more experts, which other devices hold."""
    routed = experts_case(tokens, router.count, shape, kind, numerics)
    x, *stacks = routed.arrays[:3]
    scores = np.round(noise((tokens, shape[0] + 3)) * 8) / 8
    live = np.arange(tokens) != 1
    scores[live, 2] = -9
    scores[-1, 3] = 9
    return Case(
        "mixture",
        routed.about,
        (x, scores, live, np.int32(2), *stacks),
        (router, numerics),
        live=routed.live,
        alone=(x[-1:], scores[-1:], live[-1:], np.int32(2), *stacks),
        place=routed.place,
        tolerance=routed.tolerance,
        traffic=routed.traffic,
        finish=LazyResidual.materialize,
    )


def attention_step_case(
    context: int, window: int, shape: tuple[int, int, int], numerics: Numerics, first: int = 0
) -> Case:
    """As `attention_case`. What the windows will write is NaN until then."""
    paged = attention_case(context, window, shape, numerics, first)
    heads, kv_heads, width = shape
    _, pages, tables, starts, lengths = paged.arrays
    positions = starts[:2, None] + np.arange(window)
    written = np.take_along_axis(tables[:2], positions // BLOCK, 1), slice(None), positions % BLOCK
    for pool in (pages.keys, pages.values):
        pool[written] = pool[0, 0, 0]
    angles = noise((3 * window, width // 8), spread=3)
    norms: Any = noise((2, width), spread=0.3)
    x = Heads(noise((3 * window, heads, 2 * width)), *noise((2, 3 * window, kv_heads, width)))  # type: ignore[arg-type]
    gates = AttentionGates(norms[0], norms[1], np.cos(angles), np.sin(angles), _EPS)
    lone = gates.replace(cos=gates.cos[:1], sin=gates.sin[:1]), jax.tree.map(lambda y: y[:1], x)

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
        alone=(pages, *lone, tables[:1], starts[:1], np.ones(1, np.int32)),
        place=(0,),
        tolerance=paged.tolerance,
        traffic=paged.traffic,
    )


def delta_step_case(
    batch: int, window: int, shape: tuple[int, int, int, int], numerics: Numerics, taps: int = 4
) -> Case:
    """`shape` is (key heads, value heads, their widths). Two rows of padding follow the batch."""
    key_heads, heads, key_dim, value_dim = shape
    live = np.arange(batch + 2) < batch
    channels = 2 * key_heads * key_dim + heads * value_dim
    slots = (live * (batch - np.arange(batch + 2))).astype(np.int32)
    pending = (slots + window - batch) % (window + 1)
    widths = live * np.int32(window)
    recurrent_state = noise((batch + 2, heads, value_dim, key_dim))
    tail = _tail(batch + 2, taps - 1, window + 1, shape)
    for array in jax.tree.leaves(tail.log):
        for slot, count in zip(slots, pending * live, strict=True):
            array[slot, count:] = np.nan
    recurrent_state[0] = np.nan
    weights = noise((taps, channels), np.float32 if numerics.exact else jnp.bfloat16)
    small: Any = weights, *(noise((2, heads)) - 1), noise((value_dim,)), key_dim, _EPS
    gates = DeltaGates(*small)
    z = (batch + 2, window, heads, value_dim)
    x: Any = noise((*z[:2], channels), spread=0.9), noise(z), *noise((2, *z[:3]))
    rows: Any = slots, pending, widths
    lone_rows: Any = slots[:1], pending[:1], np.ones(1, np.int32)
    return Case(
        "delta_step",
        f"{batch} windows of {window}, {heads} heads of {value_dim} x {key_dim}",
        (recurrent_state, tail, DeltaRows(*rows), gates, Projections(*x)),
        (numerics,),
        live=lambda result: [result[0][1:], *(y[:batch] for y in jax.tree.leaves(result[1:]))],
        alone=(
            recurrent_state,
            tail,
            DeltaRows(*lone_rows),
            gates,
            Projections(*(y[:1, :1] for y in x)),
        ),
        place=(0, 0),
        tolerance=_tolerance(numerics.exact),
        traffic=2 * batch * recurrent_state[0].nbytes,
    )


def delta_keep_case(
    layers: int, batch: int, window: int, shape: tuple[int, int, int, int], taps: int = 4
) -> Case:
    """As `delta_step_case`. Each row keeps another number of its tokens."""
    tails, windows = (
        [jax.tree.map(lambda x, by=layer: x + by, tail) for layer in range(layers)]
        for tail in (
            _tail(batch + 1, taps - 1, window + 1, shape),
            _tail(batch + 2, window, window, shape),
        )
    )
    rows = np.arange(batch + 2, dtype=np.int32)
    work = windows, np.maximum(batch - rows, 0), (rows % window + 1) * (rows < batch)
    return Case(
        "delta_keep",
        f"{layers} layers, {batch} windows of {window}",
        (tails, *work),
        (),
        live=lambda result: [x[1:] for x in jax.tree.leaves(result[0])],
        alone=(tails, *jax.tree.map(lambda x: x[:1], work)),
        place=(0,),
        tolerance=0,
        traffic=2 * size_in_bytes(windows),
        finish=lambda kept: (kept, kept[-1].qkv[batch:]),
    )


def _tail(rows: int, tokens: int, entries: int, shape: tuple[int, int, int, int]) -> DeltaTail:
    key_heads, heads, key_dim, value_dim = shape
    log: Any = (
        np.exp(-np.abs(noise((rows, entries, heads), spread=0.1))),
        noise((rows, entries, key_heads, key_dim), spread=key_dim**-0.5),
        noise((rows, entries, heads, value_dim)),
    )
    qkv: Any = noise((rows, tokens, 2 * key_heads * key_dim + heads * value_dim))
    return DeltaTail(qkv, DeltaLog(*log))
