"""The reference for a mixture of experts. It reads only the experts that some token chose."""

from dataclasses import dataclass
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.ops import Numerics
from mtp_jax.ops.dense import linear
from mtp_jax.ops.residual import RowSum
from mtp_jax.quant import Matrix, select_experts


@dataclass(frozen=True)
class Router:
    """How a token is routed. Each of its `count` (token, expert) pairs is called a choice."""

    count: int
    renormalise: bool  # The softmax runs over the chosen experts alone, rather than over all.

    def routing_weights(
        self, top_scores: Float32[Array, "T R"], scores: Float32[Array, "T E"], row_sum: RowSum
    ) -> Float32[Array, "T R"]:
        """Return the softmax weights of `top_scores`, which are in descending order."""
        largest = top_scores[:, :1]
        softmax_over = top_scores if self.renormalise else scores
        return jnp.exp(top_scores - largest) / row_sum(jnp.exp(softmax_over - largest))


def fills_tall_tiles(choices: int, experts: int) -> bool:
    """Whether the average expert has enough choices to make a tile of more than 8 tokens pay."""
    return choices > 8 * experts


def routed_experts(
    x: Float32[Array, "T H"],
    gate_up: Matrix,
    down: Matrix,
    chosen: Int32[Array, "T R"],
    routing_weights: Float32[Array, "T R"],
    live: Bool[Array, "T R"],
    numerics: Numerics,
) -> Float32[Array, "T H"]:
    """Sum the expert outputs of each token's live choices, times their routing weights.

    `gate_up` is [E, 2 I, H] with the gate's rows first, and `down` is [E, H, I].

    The choices are sorted by expert and run in tiles. A tile that reaches into the next expert's
    choices computes them wrongly, but the next tile starts there and overwrites them.
    """
    no_expert = down.shape[0]  # It sorts after every real expert.
    per_token = chosen.shape[1]
    height = 32 if fills_tall_tiles(chosen.size, no_expert) else 8
    experts = jnp.where(live, chosen, no_expert).ravel()
    order = jnp.argsort(experts)
    experts = jnp.pad(experts[order], (0, height), constant_values=no_expert)
    tokens = jnp.pad(order // per_token, (0, height))
    routing_weights = jnp.pad(routing_weights.ravel()[order], (0, height))[:, None]

    def run_tile(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        start, out = carry
        expert = experts[start]
        rows = x[lax.dynamic_slice_in_dim(tokens, start, height)]
        gate, up = jnp.split(linear(rows, select_experts(gate_up, expert), numerics), 2, axis=-1)
        result = linear(jax.nn.silu(gate) * up, select_experts(down, expert), numerics)
        result *= lax.dynamic_slice_in_dim(routing_weights, start, height)
        done = (lax.dynamic_slice_in_dim(experts, start, height) == expert).sum()
        return start + done, lax.dynamic_update_slice_in_dim(out, result, start, 0)

    initial = jnp.int32(0), jnp.zeros((len(experts), x.shape[1]), jnp.float32)
    _, out = lax.while_loop(lambda carry: experts[carry[0]] != no_expert, run_tile, initial)
    results = out[jnp.argsort(order).reshape(chosen.shape).T]
    return reduce(jnp.add, jnp.where(live.T[..., None], results, 0))
