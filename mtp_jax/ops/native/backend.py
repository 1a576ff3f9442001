"""The native backend: the JAX side of the C++ kernels.

An operation falls back to its reference for any weight format, dtype or width that has no kernel.
"""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.ops import Numerics, attention, delta_prefill, delta_step, dense, experts
from mtp_jax.ops.attention import Pages
from mtp_jax.quant import Layered, LayerIndex, Matrix, QuantizedWeight
from mtp_jax.quant.storage import float_dtype

_STEP = 32  # The number of inputs that the widest vector instructions take at once.
_MAX_KEY_DIM = 256


def _has_kernel(weight: Matrix) -> bool:
    """The kernels read only unquantised bfloat16 arrays, in rows of whole steps."""
    weight = weight.stack if isinstance(weight, Layered) else weight
    return (
        not isinstance(weight, QuantizedWeight)
        and float_dtype(weight.dtype) == jnp.bfloat16
        and weight.shape[-1] % _STEP == 0
    )


def linear(
    x: Float32[Array, "T n"], weight: Matrix, numerics: Numerics, outputs: int | None = None
) -> Float32[Array, "T m"]:
    if not _has_kernel(weight):
        return dense.linear(x, weight, numerics, outputs)
    own = Layered.of(weight) if isinstance(weight, Layered) else None
    if own:
        return _multiply(x, own.stack, jnp.full(len(x), own.index.value), numerics, outputs)
    return _multiply(x, weight, jnp.zeros(len(x), jnp.int32), numerics, outputs)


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
    if not (_has_kernel(gate_up) and _has_kernel(down)):
        return experts.routed_experts(x, gate_up, down, chosen, routing_weights, live, numerics)
    no_expert = down.shape[0]
    wanted = jnp.where(live, chosen, no_expert).ravel()
    wanted, order = lax.sort_key_val(wanted, jnp.arange(len(wanted)))
    if isinstance(down, Layered):
        wanted = jnp.where(wanted < no_expert, wanted + down.index.value * no_expert, -1)
        gate_up, down = gate_up.stack, down.stack
    inputs = x[order // chosen.shape[1]]
    gate, up = jnp.split(_multiply(inputs, gate_up, wanted, numerics), 2, -1)
    results = _multiply(jax.nn.silu(gate) * up, down, wanted, numerics)
    places = jnp.argsort(order).reshape(chosen.shape)
    weighted = results[places.T] * routing_weights.T[..., None]
    return reduce(jnp.add, jnp.where(live.T[..., None], dense.no_fma(weighted), 0))


def _multiply(
    x: Float32[Array, "T n"],
    stack: Matrix,
    chosen: Int32[Array, " T"],
    numerics: Numerics,
    outputs: int | None = None,
) -> Float32[Array, "T m"]:
    """Multiply each row of `x` by the matrix of `stack` that `chosen` names for it."""
    out = jax.ShapeDtypeStruct((len(x), outputs or stack.shape[-2]), jnp.float32)
    name = "mtp_jax_multiply" if numerics.exact else "mtp_jax_round_and_multiply"
    return jax.ffi.ffi_call(name, out)(x, stack, chosen)


def paged_attention(
    q: Float32[Array, "rows Q Hq D"],
    pages: Pages,
    layer: LayerIndex,
    tables: Int32[Array, "rows M"],
    starts: Int32[Array, " rows"],
    lengths: Int32[Array, " rows"],
    first: int,
    numerics: Numerics,
) -> Float32[Array, "rows Q Hq D"]:
    if not _has_kernel(pages.keys):
        return attention.paged_attention(q, pages, layer, tables, starts, lengths, first, numerics)
    call = jax.ffi.ffi_call("mtp_jax_attention", jax.ShapeDtypeStruct(q.shape, jnp.float32))
    keys, values = (x.reshape(-1, *x.shape[2:]) for x in (pages.keys, pages.values))
    tables = tables * pages.keys.shape[1] + layer.value
    return call(q, keys, values, tables, starts, lengths, first=first)


delta_scan = delta_prefill.delta_scan
delta_rule = delta_step.delta_rule
