"""Test cases for the fused operations of a step. They follow the conventions of `cases`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.delta_gates import GatedNorm
from mtp_jax.ops.delta_rule import DeltaRows
from mtp_jax.ops.dense import Gated
from mtp_jax.ops.experts import Router
from mtp_jax.ops.mixture import Mixed, MixtureWeights
from mtp_jax.ops.residual import ExpertOutputs, LazyResidual, SplitK, materialize
from mtp_jax.ops.selfcheck import in_decode
from mtp_jax.ops.selfcheck.case import Case, Rerun, last_tokens, rounding_tolerance
from mtp_jax.ops.selfcheck.cases import attention_case, experts_case
from mtp_jax.ops.selfcheck.inputs import (
    EPS,
    LAYER,
    DeltaShape,
    Kind,
    as_floats,
    delta_gates,
    delta_projections,
    delta_tail,
    layer_index,
    layered,
    matrix,
    noise,
    stacked,
    unwritten_windows,
    written_and_spared,
)
from mtp_jax.quant.storage import size_in_bytes


def add_norm_case(tokens: int, width: int, narrow: bool) -> Case:
    """The stream has a term of each kind: expert outputs, a scaled split-K sum and a plain one."""
    rows = noise((3 * tokens, width))
    rows[-1] = np.nan  # Indexing by the place -1 would read this row.
    places: Any = np.arange(3 * tokens, dtype=np.int32)[::-1].reshape(tokens, 3) - 1
    routing_weights = noise((tokens, 3))
    partial_sums = noise((2, tokens, width))
    scale = noise((tokens, 1))
    plain = noise((1, tokens, width))

    def stream(some: slice) -> LazyResidual:
        experts = ExpertOutputs(rows, places[some], routing_weights[some])
        scaled = SplitK(partial_sums[:, some], scale[some])
        return LazyResidual((experts, scaled, SplitK(plain[:, some])))

    weight = layered(noise((width,), spread=0.3))
    about = f"{tokens} tokens of {width}"
    some = last_tokens(tokens)
    return Case(
        "add_norm",
        f"{about}, rounded" if narrow else about,
        (stream(slice(None)), weight),
        (EPS, narrow),
        live=list,
        rerun=Rerun.of_tokens(some, (stream(some), weight)),
        tolerance=rounding_tolerance(not narrow),
        traffic=8 * tokens * width * 4,
        finish=list,
    )


def linears_case(
    tokens: int, inputs: int, widths: Sequence[int], kind: Kind, numerics: Numerics, gated: int = 0
) -> Case:
    """Make a weight for each of the `widths`, and a gate and up pair that is `gated` wide.

    A weight whose width is no multiple of 64 stays in bfloat16, as in the published checkpoints.
    """
    own = [matrix((width, inputs), "bfloat16" if width % 64 else kind) for width in widths]
    weights: list[Any] = [layered(weight) for weight in own]
    if gated:
        up = matrix((gated, inputs), kind)
        gate = jax.tree.map(lambda x: x[::-1].copy(), up)
        own += [gate, up]
        weights.append(Gated(layered(gate), layered(up)))
    x = noise((tokens, inputs))
    some = last_tokens(tokens)
    outputs = " + ".join(str(weight.shape[0]) for weight in own)
    return Case(
        "linears",
        f"{tokens} tokens, {outputs} x {inputs} {kind}",
        (x, tuple(weights)),
        (numerics,),
        live=list,
        rerun=Rerun.of_tokens(some, (x[some], tuple(weights))),
        tolerance=rounding_tolerance(numerics.exact or not gated),
        traffic=size_in_bytes(own),
        finish=lambda results: [SplitK(parts).materialize() for parts in results],
    )


def shortlist_case(
    tokens: int, shape: tuple[int, int], kind: Kind, numerics: Numerics, whole: bool
) -> Case:
    """The draft vocabulary is about a quarter of the weight's rows."""
    x = noise((tokens, shape[1]))
    weight = matrix(shape, kind)
    outputs = shape[0] // 4 + 1
    needed = shape[0] if whole else outputs
    some = last_tokens(tokens)
    return Case(
        "shortlist_linear",
        f"{tokens} tokens, {needed} rows of {shape[0]} x {shape[1]} {kind}",
        (x, weight, np.bool_(whole)),
        (numerics, outputs),
        live=lambda out: [out],
        rerun=Rerun.of_tokens(some, (x[some], weight, np.bool_(True))),
        tolerance=1e-4,
        traffic=size_in_bytes(weight) * needed // shape[0],
        finish=lambda out: out[:, :needed],
    )


def mixture_case(
    tokens: int, router: Router, shape: tuple[int, int, int], kind: Kind, numerics: Numerics
) -> Case:
    """Extend `experts_case` with a shared expert, and three more experts that other devices hold.

    This device's experts start at id 2, and the second token is padding. Each router logit is one
    element of the stream, in which the logits tie or differ by more than any rounding.
    """
    experts, hidden, width = shape
    routed = experts_case(tokens, router.count, shape, kind, numerics)
    scores = np.round(noise((tokens, experts + 3)) * 8) / 8
    live = np.arange(tokens) != 1
    scores[live, 2] = -9  # No live token chooses the expert whose weights are NaN.
    scores[-1, 3] = 4  # A token that is rerun chooses one of this device's experts.
    columns = np.linspace(0, hidden - 1, experts + 3).astype(int)
    partial_sums = noise((3, tokens, hidden), spread=0.5)
    partial_sums[:, :, columns] = np.multiply.outer([0.25, 1, -0.25], scores)
    norm = noise((hidden,), spread=0.3)
    norm[columns] = 0
    up = matrix((width, hidden), kind)
    shared = jax.tree.map(lambda x: x[::-1].copy(), up), up, matrix((hidden, width), kind)
    weights = MixtureWeights(
        norm=layered(norm),
        router=layered(np.equal.outer(columns, np.arange(hidden)).astype(jnp.bfloat16)),
        gate_up=routed.arrays[1],
        down=routed.arrays[2],
        shared_gate=layered(noise((1, hidden), jnp.bfloat16, spread=hidden**-0.5)),
        shared_gate_up=Gated(layered(shared[0]), layered(shared[1])),
        shared_down=layered(shared[2]),
    )

    def arrays(some: slice) -> tuple[Any, ...]:
        terms = SplitK(partial_sums[:1, some]), SplitK(partial_sums[1:, some])
        return LazyResidual(terms), weights, live[some], np.int32(2)

    def finish(mixed: Mixed) -> list[Any]:
        return [mixed.stream, materialize(mixed.update)]

    some = last_tokens(tokens)
    chosen = np.argsort(-scores[live], kind="stable")[:, : router.count] - 2
    used = len(np.intersect1d(chosen, range(experts)))
    return Case(
        "mixture",
        routed.about,
        arrays(slice(None)),
        (router, EPS, numerics),
        live=lambda results: [x[live] for x in results],
        rerun=Rerun.of_tokens(some, arrays(some)),
        tolerance=1e-4 if numerics.exact else 1e-2,
        traffic=(used + 1) * size_in_bytes(shared),
        finish=finish,
    )


class AttentionStyle(NamedTuple):
    """The parts of attention in which the model types differ."""

    output_gate: bool
    qk_norm: bool
    rotary_fraction: float


QWEN3_NEXT = AttentionStyle(output_gate=True, qk_norm=True, rotary_fraction=0.25)
QWEN3 = AttentionStyle(output_gate=False, qk_norm=True, rotary_fraction=1)
LLAMA = AttentionStyle(output_gate=False, qk_norm=False, rotary_fraction=1)


def attention_step_case(
    context: int,
    window: int,
    shape: tuple[int, int, int],
    numerics: Numerics,
    first: int = 0,
    fp8: bool = False,
    style: AttentionStyle = QWEN3_NEXT,
) -> Case:
    """Extend `attention_case`. The places that the rows will write start out as NaN."""
    paged = attention_case(context, window, shape, numerics, first, fp8)
    heads, kv_heads, width = shape
    _, pages, layer, tables, starts, lengths = paged.arrays
    is_live = np.arange(window) < lengths[:, None]
    positions = starts[:, None] + np.arange(window)
    written_pages = np.take_along_axis(tables, positions // BLOCK, 1)[is_live]
    offsets = positions[is_live] % BLOCK
    for pool in (pages.keys, pages.values):
        pool[written_pages, LAYER, :, offsets] = pool[0, 0, 0, 0]  # NaN, in the pool's stored type.
    tokens = is_live.size
    angles = noise((tokens, round(width * style.rotary_fraction) // 2), spread=3)
    turns: Any = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    q_weight, k_weight = (
        layered(x) if style.qk_norm else None for x in noise((2, width), spread=0.3)
    )
    k, v = noise((2, tokens, kv_heads, width))
    x = Heads(noise((tokens, heads, 2 * width if style.output_gate else width)), k, v)
    for array in jax.tree.leaves(x):
        array[~is_live.ravel()] = np.nan
    kv_scales = layered(np.array([0.7, 0.3], np.float32)) if fp8 else None
    gates = AttentionGates(q_weight, k_weight, turns, EPS, kv_scales)
    arrays = pages, layer, gates, x, tables, starts, lengths

    if window == BLOCK:
        own_rows = np.flatnonzero(tables[:, 0] == tables[0, 0]).tolist()
        rerun = in_decode.attention_rerun(arrays, own_rows, first, numerics)
    else:
        lone_gates = gates.replace(turns=turns[:1])
        lone = jax.tree.map(lambda y: y[:1], (x, tables, starts, np.ones_like(lengths)))
        rerun = Rerun((pages, layer, lone_gates, *lone), _first_output, _first_output)

    def live(result: Any) -> list[np.ndarray]:
        pages, out = result
        keys, values = (as_floats(y[written_pages, :, :, offsets]) for y in jax.tree.leaves(pages))
        attended = out[(is_live & (positions >= first)).ravel()]
        return [*written_and_spared(keys), *written_and_spared(values), attended]

    return Case(
        "attention_step",
        paged.about,
        arrays,
        (first, numerics),
        live=live,
        rerun=rerun,
        tolerance=0.1 if fp8 else paged.tolerance,  # An entry may round to the next FP8 value.
        traffic=paged.traffic,
    )


def _first_output(result: Any) -> list[np.ndarray]:
    return [result[-1][0]]


def delta_step_case(
    batch: int, window: int, shape: DeltaShape, numerics: Numerics, taps: int = 4
) -> Case:
    """Two rows are padding, and every other live row takes a snapshot."""
    _, heads, key_dim, value_dim = shape
    rows = _delta_rows(batch, window)
    tail = _stored_tail(rows, window, shape, taps)
    for array in jax.tree.leaves(tail.log):
        for slot, count in zip(rows.slots, rows.pending, strict=True):
            array[slot, count:] = np.nan
    recurrent_state = noise((len(tail.qkv), heads, value_dim, key_dim))
    recurrent_state[rows.snapshots] = np.nan  # This includes the scratch row.
    stored = stacked(recurrent_state), stacked(tail)
    windows = unwritten_windows(batch + 2, window, shape)
    layer = layer_index()
    gates = delta_gates(shape, taps, numerics)
    x = delta_projections(batch + 2, window, shape)

    one = np.ones(1, np.int32)
    lone_rows = jax.tree.map(lambda y: y[:1], rows).replace(widths=one, to_boundary=one)
    lone_x = jax.tree.map(lambda y: y[:1, :1], x)
    alone = *stored, unwritten_windows(1, 1, shape), layer, lone_rows, gates, lone_x

    def first_token(result: Any) -> list[np.ndarray]:
        state, _, out = result
        return [state[rows.slots[0], LAYER], out[0, 0]]

    def live(result: Any) -> list[np.ndarray]:
        state, windows, out = result
        parts = [*written_and_spared(state[1:]), out[:batch]]
        for array in jax.tree.leaves(windows):
            parts += written_and_spared(array[:batch])
        return parts

    return Case(
        "delta_step",
        f"{batch} windows of {window}, {heads} heads of {value_dim} x {key_dim}",
        (*stored, windows, layer, rows, gates, x),
        (),
        live=live,
        rerun=Rerun(alone, first_token, first_token),
        tolerance=1e-4,
        traffic=(2 * batch + np.count_nonzero(rows.snapshots)) * recurrent_state[0].nbytes,
    )


def delta_output_case(
    tokens: int, heads: int, outputs: int, kind: Kind, numerics: Numerics
) -> Case:
    """The heads are 128 wide."""
    read, z = noise((2, tokens, heads, 128))
    norm = GatedNorm(read, z, layered(noise((128,))), EPS)
    own = matrix((outputs, heads * 128), kind)
    weight = layered(own)
    some = last_tokens(tokens)
    return Case(
        "delta_output",
        f"{tokens} tokens, {outputs} x {heads * 128} {kind}",
        (norm, weight),
        (numerics,),
        live=lambda out: [out],
        rerun=Rerun.of_tokens(some, (norm.replace(read=read[some], z=z[some]), weight)),
        tolerance=rounding_tolerance(numerics.exact),
        traffic=size_in_bytes(own),
        finish=lambda parts: SplitK(parts).materialize(),
    )


def delta_keep_case(layers: int, batch: int, window: int, shape: DeltaShape, taps: int = 4) -> Case:
    """The rows are those of `delta_step_case`, and keep different numbers of their tokens."""

    def for_each_layer(array: np.ndarray) -> np.ndarray:
        return np.stack([array + layer for layer in range(layers)], axis=1)

    rows = _delta_rows(batch, window)
    tail = jax.tree.map(for_each_layer, _stored_tail(rows, window, shape, taps))
    windows = jax.tree.map(for_each_layer, delta_tail(batch + 2, window, window, shape))
    kept = np.minimum(np.arange(batch + 2, dtype=np.int32) % window + 1, rows.widths)
    alone = tail, *jax.tree.map(lambda x: x[:1], (windows, rows, kept))

    def first_row(tail: Any) -> list[np.ndarray]:
        return [tail.qkv[rows.snapshots[0]], *(x[rows.slots[0]] for x in jax.tree.leaves(tail))]

    return Case(
        "delta_keep",
        f"{layers} layers, {batch} windows of {window}",
        (tail, windows, rows, kept),
        (),
        live=lambda tail: [x[1:] for x in jax.tree.leaves(tail)],
        rerun=Rerun(alone, first_row, first_row),
        tolerance=0,
        traffic=2 * size_in_bytes(windows),
    )


def _delta_rows(batch: int, window: int) -> Any:
    """The slots are in reverse order, and the snapshots fall at different places in the windows."""
    index = np.arange(batch + 2)
    live = index < batch
    slots = batch - index
    pending = (window - index) % (window + 1)
    saves = index % 2 == 0
    snapshots = saves * (batch + 1 + index // 2)
    to_boundary = np.where(saves, (window // 2 + index // 2) % window + 1, BLOCK)
    fields: Any = slots, pending, window, snapshots, to_boundary
    return DeltaRows(*((field * live).astype(np.int32) for field in fields))


def _stored_tail(rows: Any, window: int, shape: DeltaShape, taps: int) -> Any:
    """Snapshots have a convolution history but no log. One more row follows them, unused."""
    tail = delta_tail(rows.snapshots.max() + 2, taps - 1, window + 1, shape)
    return tail.replace(log=jax.tree.map(lambda x: x[: rows.slots.max() + 1], tail.log))
