"""The native backend: the JAX side of the C++ kernels.

An operation falls back to its reference for any weight format, dtype or width that has no kernel.
"""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.ops import Numerics, attention, delta_chunk, delta_step, dense, experts
from mtp_jax.ops.attention import Pages
from mtp_jax.ops.delta_chunk import DeltaBlocks, DeltaInputs
from mtp_jax.ops.delta_step import DeltaLog, DeltaRows
from mtp_jax.ops.native import build
from mtp_jax.quant import Matrix, QuantizedWeight
from mtp_jax.quant.storage import float_dtype

_STEP = 32  # The number of inputs that the widest vector instructions take at once.
_MAX_KEY_DIM = 256


def _has_kernel(weight: Matrix) -> bool:
    """The kernels read only unquantised bfloat16 arrays, in rows of whole steps."""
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
    if numerics.prefill and not numerics.exact and build.PAIRS in build.instructions():
        out = jax.ShapeDtypeStruct((len(x), outputs or weight.shape[0]), jnp.float32)
        return jax.ffi.ffi_call("mtp_jax_multiply_blocks", out)(x, weight)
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
    tables: Int32[Array, "rows M"],
    starts: Int32[Array, " rows"],
    lengths: Int32[Array, " rows"],
    first: int,
    numerics: Numerics,
) -> Float32[Array, "rows Q Hq D"]:
    if not _has_kernel(pages.keys):
        return attention.paged_attention(q, pages, tables, starts, lengths, first, numerics)
    call = jax.ffi.ffi_call("mtp_jax_attention", jax.ShapeDtypeStruct(q.shape, jnp.float32))
    return call(q, pages.keys, pages.values, tables, starts, lengths, first=first)


def delta_prefill(
    recurrent_state: Float32[Array, "S Hv V K"],
    blocks: DeltaBlocks,
    inputs: DeltaInputs,
    numerics: Numerics,
) -> tuple[Float32[Array, "S Hv V K"], Float32[Array, "N L Hv V"]]:
    _, _, value_dim, key_dim = recurrent_state.shape
    if value_dim % _STEP or key_dim % _STEP:
        return delta_chunk.delta_prefill(recurrent_state, blocks, inputs, numerics)
    results = [jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (recurrent_state, inputs.v)]
    call = jax.ffi.ffi_call("mtp_jax_delta_prefill", results, input_output_aliases={0: 0})
    # The kernel takes every field as an argument, with the decay in place of its logarithm.
    inputs = inputs.replace(log_decay=jnp.exp(inputs.log_decay))
    recurrent_state, out = call(recurrent_state, *jax.tree.leaves((blocks, inputs)))
    return recurrent_state, out


def delta_rule(
    recurrent_state: Float32[Array, "S Hv V K"], log: DeltaLog, rows: DeltaRows, window: DeltaInputs
) -> tuple[Float32[Array, "S Hv V K"], DeltaLog, Float32[Array, "B W Hv V"]]:
    key_dim = recurrent_state.shape[3]
    if key_dim % _STEP or key_dim > _MAX_KEY_DIM:
        return delta_step.delta_rule(recurrent_state, log, rows, window)
    decay = jnp.exp(window.log_decay)
    results = [
        jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (recurrent_state, window.v, window.v)
    ]
    call = jax.ffi.ffi_call("mtp_jax_delta_rule", results, input_output_aliases={0: 0})
    fields = jax.tree.leaves((log, rows, window.replace(log_decay=decay)))
    recurrent_state, updates, out = call(recurrent_state, *fields)
    return recurrent_state, DeltaLog(decay, window.k, updates), out
