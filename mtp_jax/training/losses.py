"""What the backbone and the head are trained to minimise, on one sequence."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.model.network import Model
from mtp_jax.model.passes import Pass, einsum

Metrics = dict[str, Array]
_BALANCE = 0.01  # The weight of the load-balancing loss of Switch Transformers (arXiv 2101.03961).


class _BalancedPass(Pass):
    """The plain pass, adding up how unevenly the experts are used."""

    def __init__(self, positions: Int32[Array, " T"]) -> None:
        super().__init__(positions)
        self.imbalance = jnp.zeros(())

    def route(
        self, scores: Float32[Array, "T E"], count: int
    ) -> tuple[Float32[Array, "T R"], Int32[Array, "T R"]]:
        (best, chosen), experts = super().route(scores, count), scores.shape[-1]
        load = jax.nn.one_hot(chosen, experts).mean((0, 1))
        self.imbalance += experts * load @ jax.nn.softmax(scores).mean(0)
        return best, chosen


class _ChainPass(_BalancedPass):
    """Runs the head on a chain of drafts from every position at once, one depth per call.

    As in decoding, a chain sees the first-depth entries up to its start, which are made from true
    hidden states, and after them only its own.
    """

    def __init__(self, positions: Int32[Array, " T"]) -> None:
        super().__init__(positions)
        self.entries: list[tuple[Array, Array]] = []

    def attend(
        self,
        layer: int,
        q: Float32[Array, "T Hq D"],
        k: Float32[Array, "T G D"],
        v: Float32[Array, "T G D"],
    ) -> Float32[Array, "T Hq D"]:
        length, group = len(q), q.shape[1] // k.shape[1]
        self.entries.append((jnp.repeat(k, group, axis=1), jnp.repeat(v, group, axis=1)))
        (keys, values), *own = self.entries
        shared = jnp.where(jnp.tri(length, dtype=bool), einsum("thd,shd->hts", q, keys), -jnp.inf)
        scores = [shared, *((q * key).sum(-1).T[..., None] for key, _ in own)]
        weights = jax.nn.softmax(jnp.concatenate(scores, axis=-1))
        out = einsum("hts,shd->thd", weights[..., :length], values)
        for depth, (_, value) in enumerate(own):
            out += weights[..., length + depth].T[..., None] * value
        return out


def backbone_loss(model: Model, tokens: Int32[Array, " T"]) -> tuple[Float32[Array, ""], Metrics]:
    """Cross-entropy of the next token."""
    run = _BalancedPass(jnp.arange(len(tokens)))
    logits = model.logits(model.hidden(tokens, run), run)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits[:-1], tokens[1:]).mean()
    return loss + _BALANCE * run.imbalance, {"loss": loss}


def chain_logits(
    model: Model, tokens: Int32[Array, " T"], hidden: Float32[Array, "T H"], depths: int
) -> tuple[list[Float32[Array, "chains vocab"]], Float32[Array, ""]]:
    """Per depth d from 1, the head's guess at the backbone's logits at position d + row.

    Also returns the imbalance of the head's experts.
    """
    chains = len(tokens) - depths
    run = _ChainPass(jnp.arange(chains))
    previous, logits = hidden[:chains], []
    for depth in range(1, depths + 1):
        run.positions += 1
        previous = model.mtp(model.embed(tokens[depth : depth + chains], run), previous, run)
        logits.append(model.logits(previous, run))
    return logits, run.imbalance / depths


def head_loss(
    model: Model, tokens: Int32[Array, " T"], depths: int = 3, decay: float = 0.6
) -> tuple[Float32[Array, ""], Metrics]:
    """Divergence of the head from the backbone, with depths weighted as in FastMTP.

    `agreement_d` is how often depth d has the backbone's top token when fed the true text.
    """
    run = Pass(jnp.arange(len(tokens)))
    hidden = jax.lax.stop_gradient(model.hidden(tokens, run))
    teacher = jax.nn.log_softmax(model.logits(hidden, run))
    guesses, imbalance = chain_logits(model, tokens, hidden, depths)
    divergences, metrics = [], {}
    for depth, guess in enumerate(guesses, start=1):
        target = teacher[depth : depth + len(guess)]
        divergences.append((jnp.exp(target) * (target - jax.nn.log_softmax(guess))).sum(-1).mean())
        metrics[f"agreement_{depth}"] = (guess.argmax(-1) == target.argmax(-1)).mean()
    loss = jnp.average(jnp.stack(divergences), weights=decay ** jnp.arange(depths))
    return loss + _BALANCE * imbalance, {"loss": loss, **metrics}
