"""Sends each token to the experts that the engine chose, and measures how right that choice was.

Rounding often swaps two nearly tied experts, which is the largest honest noise of such a model.
Following the engine removes it. The *shortfall* of a choice is how far the router logit of its
worst expert lies below that of the best one left out, and is negative for the right choice.
"""

from collections.abc import Mapping
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Float32, Int32

from mtp_jax.config import Mixture, ModelConfig
from mtp_jax.engine import scoring
from mtp_jax.limits import BLOCK
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.layer_ops import Routing, UnfusedOps
from mtp_jax.oracle.inputs.outputs import Output
from mtp_jax.oracle.inputs.routes import UNKNOWN_EXPERT, experts_per_token

_TIMES_NOISE = 4
_LEAST_NOISE = 1e-3


class Follower:
    """It serves one forward pass. With no `routes`, it changes nothing."""

    def __init__(self, config: ModelConfig, routes: Int32[Array, "T layers R"] | None) -> None:
        self._routes = routes
        self._layers = [at for at, mlp in enumerate(config.mlps) if isinstance(mlp, Mixture)]
        self._shortfalls: list[Float32[Array, " T"]] = []

    @property
    def shortfalls(self) -> Float32[Array, "T mixtures"] | None:
        """NaN where the engine's choice is not known."""
        return jnp.stack(self._shortfalls, 1) if self._shortfalls else None

    def context(self, ctx: ForwardContext) -> ForwardContext:
        routes, ops = self._routes, ctx.ops
        if routes is None:
            return ctx
        assert isinstance(ops, UnfusedOps)

        def route(logits: Float32[Array, "T E"], count: int) -> Routing:
            theirs = routes[:, self._layers[len(self._shortfalls)]]
            is_known = theirs[:, 0] != UNKNOWN_EXPERT
            best, order = lax.top_k(jnp.take_along_axis(logits, theirs, 1), count)
            others = logits.at[jnp.arange(len(logits))[:, None], theirs].set(logits.min())
            self._shortfalls.append(jnp.where(is_known, others.max(1) - best[:, -1], jnp.nan))
            own_best, own = ops.route(logits, count)
            return (
                jnp.where(is_known[:, None], best, own_best),
                jnp.where(is_known[:, None], jnp.take_along_axis(theirs, order, 1), own),
            )

        # Without a loop, the layers are traced one after another, as `route` needs.
        return replace(ctx, ops=replace(ops, route=route), loop=None)


def routes_of(
    config: ModelConfig, group: Mapping[scoring.Sequence, Output], blocks: scoring.Blocks, size: int
) -> Int32[np.ndarray, "T layers R"] | None:
    """Those of a step's blocks, padded to `size` blocks, if any output in the group has some."""
    if all(output.routes is None for output in group.values()):
        return None
    shape = size, BLOCK, config.num_layers, experts_per_token(config)
    padded = np.full(shape, UNKNOWN_EXPERT, np.int32)
    for row, (sequence, start) in zip(padded, blocks, strict=False):
        if (routes := group[sequence].routes) is not None:
            own = routes[start : min(start + BLOCK, len(sequence.prompt))]
            row[: len(own)] = own
    return padded.reshape(-1, *shape[2:])


def misrouting(
    shortfalls: Float[np.ndarray, "runs positions mixtures"], prompt: int
) -> Float[np.ndarray, " T"]:
    """Each token's worst shortfall, as a multiple of what rounding allows.

    The first token answers for the whole prompt.
    """
    exact, *simulated = np.nan_to_num(shortfalls)
    noise = np.abs(simulated - exact).max((0, 1))
    allowed = _TIMES_NOISE * np.maximum(noise, max(np.median(noise), _LEAST_NOISE))
    worst = np.maximum(exact / allowed, 0).max(1)
    return np.append(worst[:prompt].max(), worst[prompt:])
