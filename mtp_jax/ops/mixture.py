"""The reference for the MLP of a layer with experts, from its norm to the experts' outputs."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.ops import Numerics
from mtp_jax.ops.dense import Gated, tree_sum
from mtp_jax.ops.experts import Router
from mtp_jax.ops.residual import LazyResidual, Residual, SplitK
from mtp_jax.quant import Layered, Matrix


class MixtureWeights(NamedTuple):
    norm: Float32[Array, " H"] | Layered
    router: Matrix  # [E, H], for the experts of all devices.
    gate_up: Matrix  # [this device's experts, 2 I, H], with the gate's rows first.
    down: Matrix  # [this device's experts, H, I]
    shared_gate: Matrix  # [1, H]. The sigmoid of its product scales the shared expert's output.
    shared_gate_up: Gated
    shared_down: Matrix


class Mixed(NamedTuple):
    """What a mixture computes."""

    stream: Float32[Array, "T H"]  # The residual stream that it read.
    update: Residual  # What this device's experts add to that.
    router_logits: Float32[Array, "T E"]  # These cost nothing unless they are used.


def mixture(
    stream: LazyResidual,
    weights: MixtureWeights,
    live: Bool[Array, " T"],
    first: Int32[Array, ""],
    router: Router,
    eps: float,
    numerics: Numerics,
    add_norm: Callable[..., tuple[Array, Array]],
    linears: Callable[..., list[Array]],
    routed_experts: Callable[..., Array],
) -> Mixed:
    """Build the operation from three simpler ones of a backend.

    This device holds the experts from id `first` onwards. It skips choices of any others. The
    update of a token that is not `live` may be anything.
    """
    summed, x = add_norm(stream, weights.norm, eps, not numerics.exact)
    projections = linears(
        x, (weights.router, weights.shared_gate, weights.shared_gate_up), numerics
    )
    logits, gate, inner = (SplitK(parts).materialize() for parts in projections)

    # Without barriers XLA's CPU backend sorts all logits, and on a mesh one for both crashes it.
    top_logits, chosen = map(lax.optimization_barrier, lax.top_k(logits, router.count))
    local_ids = (chosen - first).clip(0, weights.down.shape[0] - 1)
    routing_weights = router.routing_weights(top_logits, logits, tree_sum)
    is_local = live[:, None] & (local_ids == chosen - first)
    routed = routed_experts(
        x, weights.gate_up, weights.down, local_ids, routing_weights, is_local, numerics
    )
    (shared,) = linears(inner, (weights.shared_down,), numerics)
    update = LazyResidual((SplitK(routed[None]), SplitK(shared, jax.nn.sigmoid(gate))))
    return Mixed(summed, update, logits)
