"""The routed experts, reading only those that a token chose."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.ops import Numerics
from mtp_jax.ops.dense import linear, tree_sum
from mtp_jax.ops.residual import LazyResidual
from mtp_jax.ops.storage import Matrix, pick


@dataclass(frozen=True)
class Router:
    count: int  # Experts for each token.
    renormalise: bool  # The softmax is over those alone.

    def routing_weights(
        self,
        best: Float32[Array, "T R"],
        scores: Float32[Array, "T E"],
        tree_sum: Callable[[Array], Array],
    ) -> Float32[Array, "T R"]:
        top = best[:, :1]
        return jnp.exp(best - top) / tree_sum(jnp.exp((best if self.renormalise else scores) - top))


def routed_experts(
    x: Float32[Array, "T H"],
    gate_up: Matrix,
    down: Matrix,
    chosen: Int32[Array, "T R"],
    routing_weights: Float32[Array, "T R"],
    live: Bool[Array, "T R"],
    numerics: Numerics,
) -> Float32[Array, "T H"]:
    """The sum of each token's live choices, weighted by their shares.

    `gate_up` is [E, 2 I, H], the gate's rows first, and `down` is [E, H, I].

    The choices are sorted by expert and run in tiles of a fixed height, so that a token meets the
    same matmul whoever else chose its expert. A tile that reaches into the next expert's choices
    computes them wrongly, and the next tile starts there and overwrites them.
    """
    nobody = down.shape[0]
    per_token = chosen.shape[1]
    tile = 32 if numerics.prefill else 8
    experts = jnp.where(live, chosen, nobody).ravel()
    order = jnp.argsort(experts)
    experts = jnp.pad(experts[order], (0, tile), constant_values=nobody)
    tokens = jnp.pad(order // per_token, (0, tile))
    routing_weights = jnp.pad(routing_weights.ravel()[order], (0, tile))[:, None]

    def run_tile(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        at, out = carry
        expert = experts[at]
        rows = x[lax.dynamic_slice_in_dim(tokens, at, tile)]
        gate, up = jnp.split(linear(rows, pick(gate_up, expert), numerics), 2, axis=-1)
        result = linear(jax.nn.silu(gate) * up, pick(down, expert), numerics)
        result *= lax.dynamic_slice_in_dim(routing_weights, at, tile)
        done = (lax.dynamic_slice_in_dim(experts, at, tile) == expert).sum()
        return at + done, lax.dynamic_update_slice_in_dim(out, result, at, 0)

    start = jnp.int32(0), jnp.zeros((len(experts), x.shape[1]), jnp.float32)
    _, out = lax.while_loop(lambda carry: experts[carry[0]] != nobody, run_tile, start)
    results = out[jnp.argsort(order).reshape(chosen.shape).T]
    return reduce(jnp.add, jnp.where(live.T[..., None], results, 0))


def mixture(
    x: Float32[Array, "T H"],
    scores: Float32[Array, "T E"],
    live: Bool[Array, " T"],
    first: Int32[Array, ""],
    gate_up: Matrix,
    down: Matrix,
    router: Router,
    numerics: Numerics,
    experts: Callable[..., Array] = routed_experts,
) -> LazyResidual:
    """Route the live tokens, and run those of their experts that are held, from `first` on."""
    best, chosen = lax.top_k(scores, router.count)
    places = (chosen - first).clip(0, down.shape[0] - 1)
    routing_weights = router.routing_weights(best, scores, tree_sum)
    here = live[:, None] & (places == chosen - first)
    return LazyResidual.of(experts(x, gate_up, down, places, routing_weights, here, numerics))
