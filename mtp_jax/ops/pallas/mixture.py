"""The MLP of a layer with experts: `routing`, and then `expert_choices` or `experts`.

The two paths give a token the same bits, so the tuning table may choose between them by the batch.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int32

from mtp_jax.ops import Numerics
from mtp_jax.ops import mixture as reference
from mtp_jax.ops.experts import Router
from mtp_jax.ops.mixture import Mixed, MixtureWeights
from mtp_jax.ops.pallas import routing, tuning
from mtp_jax.ops.pallas.expert_choices import run_choices
from mtp_jax.ops.pallas.experts import routed_experts, run_tiles
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.matmul import linears
from mtp_jax.ops.pallas.mosaic import THREADS
from mtp_jax.ops.pallas.multiply import can_prepare, fitted
from mtp_jax.ops.pallas.residual import add_norm
from mtp_jax.ops.residual import LazyResidual, SplitK


@jit("router", "eps", "numerics", "interpret")
def mixture(
    stream: LazyResidual,
    weights: MixtureWeights,
    live: Bool[Array, " T"],
    first: Int32[Array, ""],
    router: Router,
    eps: float,
    numerics: Numerics,
    *,
    interpret: bool,
) -> Mixed:
    experts, hidden = weights.router.shape
    if hidden % THREADS:  # Such a stream cannot be loaded in the strided layout.
        parts: Any = (partial(x, interpret=interpret) for x in (add_norm, linears, routed_experts))
        return reference.mixture(stream, weights, live, first, router, eps, numerics, *parts)

    scored = routing.score(stream, weights, numerics, interpret)
    placement = routing.Placement(live.astype(jnp.int32), first[None])
    arguments = scored, placement, weights, router, eps, numerics
    width = weights.down.shape[2]
    tiling = tuning.tiling_of("expert_choices", len(live), (experts, hidden, width))
    inputs = hidden, width, weights.shared_down.shape[1]
    if tiling and all(size % THREADS == 0 and can_prepare(size, numerics) for size in inputs):
        tiling = fitted(tiling, weights, numerics, interpret)
        update = LazyResidual((run_choices(*arguments, tiling, interpret),))
    else:
        update = run_tiles(*arguments, interpret)
    root_mean_square = jnp.sqrt(jnp.mean(scored.stream**2, axis=1, keepdims=True) + eps)
    logits = SplitK(scored.logits).materialize()[:, :experts] / root_mean_square
    return Mixed(scored.stream, update, logits)
