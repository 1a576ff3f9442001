"""What the MTP head is trained to minimise: how far its chains of drafts are from the backbone."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.limits import BLOCK
from mtp_jax.model.network import Model
from mtp_jax.training.backbone_loss import BALANCE, BalancedPass, Metrics

_DECAY = 0.6  # Of each depth's weight, as in FastMTP.
_COLDEST = 0.5  # A sharper target would say little but which token is first.


class Row(struct.PyTreeNode):
    """Examples laid end to end, each from its position 0. Padding is at position 0 too."""

    tokens: Int32[Array, " T"]
    positions: Int32[Array, " T"]
    emitted: Bool[Array, " T"]  # The model wrote it, so drafting may start after it.
    hidden: Float32[Array, "T H"]  # The backbone's.


class _ChainPass(BalancedPass):
    """Runs the head on a chain of drafts from every position at once, one depth per call.

    As in decoding, a chain sees its example's first-depth entries from position 1 up to its start,
    which are made from true hidden states, and after them only its own.
    """

    def __init__(self, positions: Int32[Array, " T"], exact: bool) -> None:
        super().__init__(positions)
        self.einsum = partial(self.einsum, precision="highest" if exact else "default")
        self.entries: list[tuple[Array, Array]] = []
        index = jnp.arange(len(positions))
        back = index[:, None] - index
        self._visible = (back >= 0) & (back < jnp.maximum(positions, 1)[:, None])

    def attend(
        self,
        layer: int,
        q: Float32[Array, "T Hq D"],
        k: Float32[Array, "T G D"],
        v: Float32[Array, "T G D"],
    ) -> Float32[Array, "T Hq D"]:
        length = len(q)
        group = q.shape[1] // k.shape[1]
        self.entries.append((jnp.repeat(k, group, axis=1), jnp.repeat(v, group, axis=1)))
        (keys, values), *own = self.entries
        shared = jnp.where(self._visible, self.einsum("thd,shd->hts", q, keys), -jnp.inf)
        scores = [shared, *((q * key).sum(-1).T[..., None] for key, _ in own)]
        weights = jax.nn.softmax(jnp.concatenate(scores, axis=-1))
        out = self.einsum("hts,shd->thd", weights[..., :length], values)
        for depth, (_, value) in enumerate(own):
            out += weights[..., length + depth].T[..., None] * value
        return out


@dataclass(frozen=True)
class HeadLoss:
    """Several depths share the head's weights (FastMTP, arXiv 2509.18362), fed the true text."""

    depths: int = 3
    temperature: float = 1.0  # That the model will be sampled at.
    variation: float = 0.9  # The share of total variation in the loss; the rest is KL divergence.
    exact: bool = True  # Otherwise a GPU may round the inputs of matmuls, as decoding does.

    def chains(self, model: Model, row: Row) -> tuple[Float32[Array, "depths T H"], _ChainPass]:
        """At [d, t], the stand-in for `row.hidden[t]` of the chain that began d tokens before."""
        run = _ChainPass(row.positions, self.exact)
        outputs = []
        previous = jnp.roll(row.hidden, 1, 0)
        embedded = model.embed(row.tokens, run)
        for depth in range(self.depths):
            run.positions = row.positions + depth
            previous = model.mtp(jnp.roll(embedded, -depth, 0), previous, run)
            outputs.append(jnp.roll(previous, depth, 0))
        return jnp.stack(outputs), run

    def __call__(self, model: Model, row: Row) -> tuple[Float32[Array, ""], Metrics]:
        """`acceptance_d` is how often depth d draws the backbone's token, under the same noise."""
        guesses, run = self.chains(model, row)
        depths = jnp.arange(self.depths)
        length = len(row.tokens)
        started = jnp.stack([jnp.roll(row.emitted, depth) for depth in range(self.depths)])
        counted = started & (row.positions > depths[:, None]) & (jnp.roll(row.positions, -1) > 0)

        # A block of tokens at a time, and again for the gradient, so that no more logits are held.
        @jax.checkpoint
        def compare(block: tuple[Array, Array]) -> tuple[Array, Array]:
            start, guessed = block
            true = model.logits(lax.dynamic_slice_in_dim(row.hidden, start, BLOCK), run)
            drafted = model.logits(guessed.reshape(-1, guessed.shape[-1]), run)
            drafted = drafted.reshape(self.depths, BLOCK, -1)
            noise = self.temperature * jax.random.gumbel(jax.random.key(start), true.shape)
            alike = (drafted + noise).argmax(-1) == (true + noise).argmax(-1)
            return self._distance(true, drafted), alike

        blocks = guesses.reshape(self.depths, -1, BLOCK, guesses.shape[-1]).swapaxes(0, 1)
        results = lax.map(compare, (jnp.arange(0, length, BLOCK), blocks))
        distance, alike = (
            jnp.where(counted, x.swapaxes(0, 1).reshape(counted.shape), 0).sum(1)
            / jnp.maximum(counted.sum(1), 1)
            for x in results
        )
        loss = jnp.average(distance, weights=_DECAY**depths)
        metrics = {f"acceptance_{depth + 1}": alike[depth] for depth in range(self.depths)}
        return loss + BALANCE * run.imbalance / self.depths, {"loss": loss, **metrics}

    def _distance(
        self, true: Float32[Array, "L vocab"], drafted: Float32[Array, "depths L vocab"]
    ) -> Float32[Array, "depths L"]:
        """Total variation is what drafts lose, but far from the target it has little gradient."""
        p, q = (jax.nn.log_softmax(x / max(self.temperature, _COLDEST)) for x in (true, drafted))
        divergence = (jnp.exp(p) * (p - q)).sum(-1)
        variation = jnp.abs(jnp.exp(p) - jnp.exp(q)).sum(-1) / 2
        return self.variation * variation + (1 - self.variation) * divergence
