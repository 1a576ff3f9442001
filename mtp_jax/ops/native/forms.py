"""Operations through the kernels. Types and widths that those cannot take go to XLA's."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.ops import Numerics, attention, delta_chunk, dense, experts
from mtp_jax.ops import delta_step as plain
from mtp_jax.ops.attention import Pages
from mtp_jax.ops.delta_chunk import DeltaBlocks, DeltaInputs
from mtp_jax.ops.delta_step import DeltaLog, DeltaRows
from mtp_jax.ops.native import build
from mtp_jax.ops.storage import Fp8Weight, Matrix

_STEP = 32  # Inputs that the widest vectors take at once.
_LONGEST_KEY = 256


def _takes(weight: Matrix) -> bool:
    return (
        not isinstance(weight, Fp8Weight)
        and weight.dtype in (jnp.bfloat16, jnp.uint16)
        and weight.shape[-1] % _STEP == 0
    )


def linear(
    x: Float32[Array, "T n"], weight: Matrix, numerics: Numerics, outputs: int | None = None
) -> Float32[Array, "T m"]:
    if not _takes(weight):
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
    """The choices are sorted by expert, so that each expert is read once."""
    if not (_takes(gate_up) and _takes(down)):
        return experts.routed_experts(x, gate_up, down, chosen, routing_weights, live, numerics)
    wanted = jnp.where(live, chosen, down.shape[0]).ravel()
    wanted, order = lax.sort_key_val(wanted, jnp.arange(len(wanted)))
    gate, up = jnp.split(_multiply(x[order // chosen.shape[1]], gate_up, wanted, numerics), 2, -1)
    results = _multiply(jax.nn.silu(gate) * up, down, wanted, numerics)
    results = results[jnp.argsort(order).reshape(chosen.shape).T] * routing_weights.T[..., None]
    return reduce(jnp.add, jnp.where(live.T[..., None], dense.no_fma(results), 0))


def _multiply(
    x: Float32[Array, "T n"],
    stack: Matrix,
    chosen: Int32[Array, " T"],
    numerics: Numerics,
    outputs: int | None = None,
) -> Float32[Array, "T m"]:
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
    if not _takes(pages.keys):
        return attention.paged_attention(q, pages, tables, starts, lengths, first, numerics)
    call = jax.ffi.ffi_call("mtp_jax_attention", jax.ShapeDtypeStruct(q.shape, jnp.float32))
    return call(q, pages.keys, pages.values, tables, starts, lengths, first=first)


def delta_prefill(
    recurrent_state: Float32[Array, "S Hv V K"],
    blocks: DeltaBlocks,
    inputs: DeltaInputs,
    numerics: Numerics,
) -> tuple[Float32[Array, "S Hv V K"], Float32[Array, "N L Hv V"]]:
    if recurrent_state.shape[2] % _STEP or recurrent_state.shape[3] % _STEP:
        return delta_chunk.delta_prefill(recurrent_state, blocks, inputs, numerics)
    results = [jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (recurrent_state, inputs.v)]
    call = jax.ffi.ffi_call("mtp_jax_delta_prefill", results, input_output_aliases={0: 0})
    arrays = jax.tree.leaves((blocks, inputs.replace(log_decay=jnp.exp(inputs.log_decay))))
    recurrent_state, out = call(recurrent_state, *arrays)
    return recurrent_state, out


def delta_rule(
    recurrent_state: Float32[Array, "S Hv V K"], log: DeltaLog, rows: DeltaRows, window: DeltaInputs
) -> tuple[Float32[Array, "S Hv V K"], DeltaLog, Float32[Array, "B W Hv V"]]:
    if recurrent_state.shape[3] % _STEP or recurrent_state.shape[3] > _LONGEST_KEY:
        return plain.delta_rule(recurrent_state, log, rows, window)
    decay = jnp.exp(window.log_decay)
    results = [
        jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (recurrent_state, window.v, window.v)
    ]
    call = jax.ffi.ffi_call("mtp_jax_delta_rule", results, input_output_aliases={0: 0})
    arrays = jax.tree.leaves((log, rows, window.replace(log_decay=decay)))
    recurrent_state, updates, out = call(recurrent_state, *arrays)
    return recurrent_state, DeltaLog(decay, window.k, updates), out


FORMS: dict[str, Callable[..., Any]] = {
    "linear": linear,
    "routed_experts": routed_experts,
    "paged_attention": paged_attention,
    "delta_prefill": delta_prefill,
    "linears": partial(dense.linears, linear=linear),
    "shortlist_linear": partial(dense.shortlist_linear, linear=linear),
    "mixture": partial(experts.mixture, experts=routed_experts),
    "attention_step": partial(attention.attention_step, attend=paged_attention),
    "delta_step": partial(plain.delta_step, rule=delta_rule),
}
