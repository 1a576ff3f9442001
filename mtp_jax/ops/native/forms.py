"""Three operations through the kernels. Types and widths that those cannot take go to XLA's."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.ops import Regime, dense, experts
from mtp_jax.ops import delta_step as plain
from mtp_jax.ops.delta_chunk import DeltaInputs
from mtp_jax.ops.delta_step import DeltaLog, DeltaRows
from mtp_jax.ops.storage import Matrix, Scaled

_STEP = 32  # Inputs that the widest vectors take at once.
_LONGEST_KEY = 256


def _takes(weight: Matrix) -> bool:
    return (
        not isinstance(weight, Scaled)
        and weight.dtype in (jnp.bfloat16, jnp.uint16)
        and weight.shape[-1] % _STEP == 0
    )


def linear(
    x: Float32[Array, "T n"], weight: Matrix, regime: Regime, outputs: int | None = None
) -> Float32[Array, "T m"]:
    if not _takes(weight):
        return dense.linear(x, weight, regime, outputs)
    return _multiply(x, weight, jnp.zeros(len(x), jnp.int32), regime, outputs)


def routed_experts(
    x: Float32[Array, "T H"],
    gate_up: Matrix,
    down: Matrix,
    chosen: Int32[Array, "T R"],
    shares: Float32[Array, "T R"],
    live: Bool[Array, "T R"],
    regime: Regime,
) -> Float32[Array, "T H"]:
    """The choices are sorted by expert, so that each expert is read once."""
    if not (_takes(gate_up) and _takes(down)):
        return experts.routed_experts(x, gate_up, down, chosen, shares, live, regime)
    wanted = jnp.where(live, chosen, down.shape[0]).ravel()
    wanted, order = lax.sort_key_val(wanted, jnp.arange(len(wanted)))
    gate, up = jnp.split(_multiply(x[order // chosen.shape[1]], gate_up, wanted, regime), 2, -1)
    results = _multiply(jax.nn.silu(gate) * up, down, wanted, regime)
    results = results[jnp.argsort(order).reshape(chosen.shape).T] * shares.T[..., None]
    return reduce(jnp.add, jnp.where(live.T[..., None], dense.rounded(results), 0))


def _multiply(
    x: Float32[Array, "T n"],
    stack: Matrix,
    chosen: Int32[Array, " T"],
    regime: Regime,
    outputs: int | None = None,
) -> Float32[Array, "T m"]:
    out = jax.ShapeDtypeStruct((len(x), outputs or stack.shape[-2]), jnp.float32)
    x = x if regime.exact else lax.reduce_precision(x, 8, 7)
    return jax.ffi.ffi_call("mtp_jax_multiply", out)(x, stack, chosen)


def delta_rule(
    memory: Float32[Array, "S Hv V K"], log: DeltaLog, rows: DeltaRows, window: DeltaInputs
) -> tuple[Float32[Array, "S Hv V K"], DeltaLog, Float32[Array, "B W Hv V"]]:
    if memory.shape[3] % _STEP or memory.shape[3] > _LONGEST_KEY:
        return plain.delta_rule(memory, log, rows, window)
    decay = jnp.exp(window.log_decay)
    results = [jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (memory, window.v, window.v)]
    call = jax.ffi.ffi_call("mtp_jax_delta_rule", results, input_output_aliases={0: 0})
    arrays = jax.tree.leaves((log, rows, window.replace(log_decay=decay)))
    memory, updates, out = call(memory, *arrays)
    return memory, DeltaLog(decay, window.k, updates), out


FORMS: dict[str, Callable[..., Any]] = {
    "linear": linear,
    "routed_experts": routed_experts,
    "linears": partial(dense.linears, linear=linear),
    "mixture": partial(experts.mixture, experts=routed_experts),
    "delta_step": partial(plain.delta_step, rule=delta_rule),
}
