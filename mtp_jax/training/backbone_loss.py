"""The loss on which a target model is trained, for one sequence."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.model import reference
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.layer_ops import Routing, route_top_k
from mtp_jax.model.network import Model

Metrics = dict[str, Array]
BALANCE_WEIGHT = 0.01
"""The weight of `LoadBalancing.loss` in a training loss."""


class LoadBalancing:
    """The load-balancing loss of Switch Transformers (arXiv 2101.03961).

    Give `route` to an `UnfusedOps`. It routes as usual, and adds each mixture's term to `loss`.
    """

    def __init__(self) -> None:
        self.loss = jnp.zeros(())

    def route(self, router_logits: Float32[Array, "T E"], count: int) -> Routing:
        best, chosen = route_top_k(router_logits, count)
        experts = router_logits.shape[-1]
        load = jax.nn.one_hot(chosen, experts).mean((0, 1))
        self.loss += experts * load @ jax.nn.softmax(router_logits).mean(0)
        return best, chosen


def backbone_loss(model: Model, tokens: Int32[Array, " T"]) -> tuple[Float32[Array, ""], Metrics]:
    """The cross-entropy of the next token, plus the load-balancing loss."""
    balancing = LoadBalancing()
    ops = replace(reference.OPS, route=balancing.route)
    ctx = ForwardContext(jnp.arange(len(tokens)), ops)
    logits = model.logits(model.hidden(tokens, ctx), ctx)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits[:-1], tokens[1:]).mean()
    return loss + BALANCE_WEIGHT * balancing.loss, {"loss": loss}
