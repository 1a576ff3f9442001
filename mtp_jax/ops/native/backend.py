"""The native backend: the JAX side of the C++ kernels.

An operation falls back to its reference for any weight format, dtype or width that has no kernel.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32, Shaped

from mtp_jax.ops import Numerics, attention, dense, experts
from mtp_jax.ops import delta_rule as reference
from mtp_jax.ops.attention import CAUSAL, Pages, Span
from mtp_jax.ops.delta_gates import DeltaInputs
from mtp_jax.ops.delta_rule import DeltaBlocks, DeltaLog, DeltaRows
from mtp_jax.quant import Layered, LayerIndex, Matrix, QuantizedWeight
from mtp_jax.quant.fp8 import Fp8Weight
from mtp_jax.quant.panels import PANEL, Halves, PanelLayout, PanelWeight
from mtp_jax.quant.storage import float_dtype

_STEP = 32  # The number of inputs that the widest vector instructions take at once.
_FIELD_DTYPES = "float32", "bfloat16", "float16", "int8", "float8_e4m3fn"
_MAX_KEY_DIM = 256
_HEAD_DIM = 128  # Of the published models' DeltaNets. Only the speed depends on it.


def has_kernel(weight: Matrix) -> bool:
    """The kernels read bfloat16 and FP8 weights in rows of whole steps, and integers in panels."""
    weight = weight.stack if isinstance(weight, Layered) else weight
    if isinstance(weight, Halves):
        return True
    if isinstance(weight, Fp8Weight):
        return weight.block[1] % _STEP == 0
    return isinstance(weight, PanelWeight) or (
        is_bfloat16(weight) and weight.shape[-1] % _STEP == 0
    )


def is_bfloat16(weight: Any) -> bool:
    return not isinstance(weight, QuantizedWeight) and float_dtype(weight.dtype) == jnp.bfloat16


def linear(
    x: Float32[Array, "T n"], weight: Matrix, numerics: Numerics, outputs: int | None = None
) -> Float32[Array, "T m"]:
    if not has_kernel(weight):
        return dense.linear(x, weight, numerics, outputs)
    return _multiply(x, weight, None, numerics, outputs)


def transposed(x: Shaped[Array, "m n"], *, rounded: bool) -> Shaped[Array, "n m"]:
    """`x` is float32 or bfloat16. The latter, or a `rounded` result, comes as bfloat16's bits."""
    from_floats = "round_and_transpose" if rounded else "transpose"
    name = "transpose_bits" if is_bfloat16(x) else from_floats
    out = jax.ShapeDtypeStruct(x.shape[::-1], jnp.float32 if name == "transpose" else jnp.uint16)
    return jax.ffi.ffi_call(f"mtp_jax_{name}", out)(x)


def row_products(
    x: Float32[Array, "B n"], weight: PanelWeight, rows: Int32[Array, "B R"], numerics: Numerics
) -> Float32[Array, "B R"]:
    """Each token times some rows. A row's whole panel is multiplied, as if it were an expert."""
    panels = weight.replace(words=weight.words[:, None], padding=0)
    products = _multiply(jnp.repeat(x, rows.shape[1], 0), panels, rows.ravel() // PANEL, numerics)
    return jnp.take_along_axis(products, rows.reshape(-1, 1) % PANEL, 1).reshape(rows.shape)


def routed_experts(
    x: Float32[Array, "T H"],
    gate_up: Matrix,
    down: Matrix,
    chosen: Int32[Array, "T R"],
    routing_weights: Float32[Array, "T R"],
    live: Bool[Array, "T R"],
    numerics: Numerics,
) -> Float32[Array, "T H"]:
    """Sort the tokens' choices by expert, so that each expert is read only once."""
    if not (has_kernel(gate_up) and has_kernel(down)):
        return experts.routed_experts(x, gate_up, down, chosen, routing_weights, live, numerics)
    no_expert = down.shape[0]
    wanted = jnp.where(live, chosen, no_expert).ravel()
    wanted, order = lax.sort_key_val(wanted, jnp.arange(len(wanted)))
    inputs = x[order // chosen.shape[1]]
    gate, up = jnp.split(_multiply(inputs, gate_up, wanted, numerics), 2, -1)
    results = _multiply(jax.nn.silu(gate) * up, down, wanted, numerics)
    places = jnp.argsort(order).reshape(chosen.shape)
    weighted = results[places.T] * routing_weights.T[..., None]
    return reduce(jnp.add, jnp.where(live.T[..., None], dense.no_fma(weighted), 0))


def _multiply(
    x: Float32[Array, "T n"],
    weight: Matrix,
    chosen: Int32[Array, " T"] | None,
    numerics: Numerics,
    outputs: int | None = None,
) -> Float32[Array, "T m"]:
    """Multiply `x` by a matrix, or each of its rows by the expert that `chosen` names for it."""
    # The kernel takes the array as it is. Even to reshape it, XLA could make a copy.
    stack, layer = weight, jnp.int32(0)
    if isinstance(weight, Layered):
        stack, layer = weight.stack, weight.index.value
    if isinstance(stack, Halves):
        halves = [Layered(half, LayerIndex.of(layer)) for half in (stack.first, stack.second)]
        both = halves if isinstance(weight, Layered) else [half.stack for half in halves]
        return jnp.concatenate([_multiply(x, half, chosen, numerics) for half in both], 1)
    count = jnp.int32(math.prod(weight.shape[:-2]))
    if chosen is None:
        chosen = jnp.zeros(len(x), jnp.int32)
    # These two shapes let XLA vectorise the activations around a matmul, which it does not do for a
    # loop that merges heads into one axis, nor for one that may overwrite its own operand.
    by_head = x.reshape(len(x), -1, math.gcd(x.shape[1], _HEAD_DIM))
    out = jax.ShapeDtypeStruct((len(x) * (outputs or weight.shape[-2]),), jnp.float32)
    name = "mtp_jax_multiply" if numerics.exact else "mtp_jax_round_and_multiply"
    arrays: Sequence[Any] = [stack]
    if isinstance(stack, Fp8Weight):
        name += "_fp8"
        arrays = [stack.values, stack.scales]
    elif isinstance(stack, PanelWeight):
        name += "_panels"
        arrays = [stack.words, _panel_settings(stack.layout)]
    return jax.ffi.ffi_call(name, out)(by_head, layer, count, chosen, *arrays).reshape(len(x), -1)


def _panel_settings(layout: PanelLayout) -> Int32[np.ndarray, " settings"]:
    """The layout as the kernel takes it, to which a zero is a minimum in units of the scale."""
    places = layout.places
    minimum = ("scale", "zero") if "zero" in places else ("minimum", "subminimum")
    coding = layout.coding
    settings = [coding.bits, bool(coding.table), coding.bias, layout.block]
    settings += [layout.block // layout.group, layout.header_words, layout.block_words]
    for name in ("scale", "subscale", *minimum):
        place = places.get(name)
        settings += [_FIELD_DTYPES.index(place.dtype), *place[1:]] if place else [0, 0, 0]
    table = np.array(coding.table or range(16), np.uint8)
    return np.concatenate([np.array(settings, np.int32), table.view(np.int32)])


def paged_attention(
    q: Float32[Array, "rows Q Hq D"],
    pages: Pages,
    layer: LayerIndex,
    tables: Int32[Array, "rows M"],
    starts: Int32[Array, " rows"],
    lengths: Int32[Array, " rows"],
    first: int,
    numerics: Numerics,
    span: Span = CAUSAL,
) -> Float32[Array, "rows Q Hq D"]:
    if pages.keys.dtype == jnp.float32 or pages.keys.shape[-1] % _STEP:
        return attention.paged_attention(
            q, pages, layer, tables, starts, lengths, first, numerics, span
        )
    call = jax.ffi.ffi_call("mtp_jax_attention", jax.ShapeDtypeStruct(q.shape, jnp.float32))
    limits = np.array([first, 2**30 if span.behind is None else span.behind, span.ahead], np.int32)
    return call(q, pages.keys, pages.values, layer.value, tables, starts, lengths, limits)


def delta_scan(
    recurrent_state: Float32[Array, "S layers Hv V K"],
    layer: LayerIndex,
    blocks: DeltaBlocks,
    inputs: DeltaInputs,
) -> tuple[Float32[Array, "S layers Hv V K"], Float32[Array, "N L Hv V"]]:
    if not has_delta_kernels(recurrent_state):
        return reference.delta_scan(recurrent_state, layer, blocks, inputs)
    return _scan("mtp_jax_delta_scan", recurrent_state, layer, blocks, inputs)


def rounded_delta_scan(
    recurrent_state: Float32[Array, "S layers Hv V K"],
    layer: LayerIndex,
    blocks: DeltaBlocks,
    inputs: DeltaInputs,
    dropped: Int32[Array, "N L"],
) -> tuple[Float32[Array, "S layers Hv V K"], Float32[Array, "N L Hv V"]]:
    """For the oracle: after each token, so many bits of the state's mantissas are rounded off."""
    return _scan("mtp_jax_rounded_delta_scan", recurrent_state, layer, blocks, inputs, dropped)


def _scan(
    name: str,
    state: Array,
    layer: LayerIndex,
    blocks: DeltaBlocks,
    inputs: DeltaInputs,
    *more: Array,
) -> tuple[Array, Array]:
    results = [jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (state, inputs.v)]
    call = jax.ffi.ffi_call(name, results, input_output_aliases={0: 0})
    # Both delta kernels take every field as an argument, with the decay in place of its logarithm.
    fields = jax.tree.leaves((blocks, inputs.replace(log_decay=jnp.exp(inputs.log_decay))))
    state, out = call(state, layer.value, *fields, *more)
    return state, out


def delta_rule(
    recurrent_state: Float32[Array, "S layers Hv V K"],
    log: DeltaLog,
    layer: LayerIndex,
    rows: DeltaRows,
    window: DeltaInputs,
) -> tuple[Float32[Array, "S layers Hv V K"], DeltaLog, Float32[Array, "B W Hv V"]]:
    if not has_delta_kernels(recurrent_state):
        return reference.delta_rule(recurrent_state, log, layer, rows, window)
    decay = jnp.exp(window.log_decay)
    results = [
        jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (recurrent_state, window.v, window.v)
    ]
    call = jax.ffi.ffi_call("mtp_jax_delta_rule", results, input_output_aliases={0: 0})
    fields = jax.tree.leaves((log, layer.value, rows, window.replace(log_decay=decay)))
    recurrent_state, updates, out = call(recurrent_state, *fields)
    return recurrent_state, DeltaLog(decay, window.k, updates), out


def has_delta_kernels(recurrent_state: Float32[Array, "S layers Hv V K"]) -> bool:
    """Prefill and decode fall back together, because the reference sums in another order."""
    key_dim = recurrent_state.shape[-1]
    return key_dim % _STEP == 0 and key_dim <= _MAX_KEY_DIM
