"""What a backbone is trained to minimise, on one sequence."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.model.context import Pass
from mtp_jax.model.network import Model

Metrics = dict[str, Array]
BALANCE = 0.01  # The weight of the load-balancing loss of Switch Transformers (arXiv 2101.03961).


class BalancedPass(Pass):
    """The plain pass, adding up how unevenly the experts are used."""

    def __init__(self, positions: Int32[Array, " T"]) -> None:
        super().__init__(positions)
        self.imbalance = jnp.zeros(())

    def route(
        self, scores: Float32[Array, "T E"], count: int
    ) -> tuple[Float32[Array, "T R"], Int32[Array, "T R"]]:
        best, chosen = super().route(scores, count)
        experts = scores.shape[-1]
        load = jax.nn.one_hot(chosen, experts).mean((0, 1))
        self.imbalance += experts * load @ jax.nn.softmax(scores).mean(0)
        return best, chosen


def backbone_loss(model: Model, tokens: Int32[Array, " T"]) -> tuple[Float32[Array, ""], Metrics]:
    """Cross-entropy of the next token."""
    run = BalancedPass(jnp.arange(len(tokens)))
    logits = model.logits(model.hidden(tokens, run), run)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits[:-1], tokens[1:]).mean()
    return loss + BALANCE * run.imbalance, {"loss": loss}
