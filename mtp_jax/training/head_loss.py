"""The loss on which the MTP head is trained: how far its drafts are from the target model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32, Shaped

from mtp_jax.limits import BLOCK
from mtp_jax.model import reference
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.layer_ops import Route, route_top_k
from mtp_jax.model.network import Model
from mtp_jax.model.stacks import LayerCursor
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.gradients.attention import causal_attention
from mtp_jax.ops.gradients.experts import routed_experts
from mtp_jax.ops.gradients.matmul import Matmuls
from mtp_jax.training.backbone_loss import BALANCE_WEIGHT, LoadBalancing, Metrics

_DEPTH_DECAY = 0.6  # Each depth's weight relative to that of the depth before, as in FastMTP.
_MIN_TEMPERATURE = 0.5  # A sharper target would teach little but which token is the most likely.


class Packed(struct.PyTreeNode):
    """Training examples packed end to end. Each starts at position 0, and padding is at 0 too."""

    tokens: Int32[Array, " T"]
    positions: Int32[Array, " T"]
    emitted: Bool[Array, " T"]  # Whether the model wrote the token, so that drafts may follow it.
    # The target model's hidden states, followed by the layers that a block drafter reads.
    hidden: Float32[Array, "T width"]


class _ChainAttention:
    """The MTP head's attention for a chain of drafts from every position at once.

    Call it once for each depth. As in decode, a chain attends to its example's entries of the first
    depth, from position 1 up to the chain's start. Those are made from the target model's hidden
    states. After them it attends only to its own entries.
    """

    def __init__(self, positions: Int32[Array, " T"], precision: str) -> None:
        self._precision = precision
        self._entries: list[tuple[Array, Array]] = []  # The keys and values of each depth.
        self._first = jnp.arange(len(positions)) - jnp.maximum(positions, 1) + 1

    def __call__(
        self, layer: LayerCursor, gates: AttentionGates, x: Heads
    ) -> Float32[Array, "T Hq D"]:
        q, k, v = gates.inputs(x, reference.row_sum)
        self._entries.append((k, v))
        shared, normaliser = causal_attention(q, *self._entries[0], self._first, self._precision)
        group = q.shape[1] // k.shape[1]
        own = [[jnp.repeat(one, group, axis=1) for one in entry] for entry in self._entries[1:]]
        weights = jax.nn.softmax(jnp.stack([normaliser, *((q * key).sum(-1) for key, _ in own)]), 0)
        out = (weights[..., None] * jnp.stack([shared, *(value for _, value in own)])).sum(0)
        return gates.output(out, x)


@dataclass(frozen=True)
class HeadLoss:
    """Trains one head at several draft depths, teacher-forced (FastMTP, arXiv 2509.18362)."""

    depths: int = 3
    temperature: float = 1.0  # The temperature at which the model will be sampled.
    variation: float = 0.9  # The weight of total variation in the loss. The rest is KL divergence.
    exact: bool = True  # Otherwise a GPU may round the inputs of matmuls, as decode does.
    vocab_size: int | None = None  # If it is set, only so many tokens are compared in each row.
    regression: float = 0  # The weight of the hidden states' relative squared error.
    # Whether an expert runs only on its own tokens. XLA cannot partition that loop over a mesh.
    routed: bool = False

    def chains(
        self, model: Model, row: Packed, route: Route = route_top_k
    ) -> tuple[Float32[Array, "depths T H"], ForwardContext]:
        """Run the head at every depth, and return its outputs and the context that it ran in.

        The output at [d, t] predicts `row.hidden[t]`, in the chain that began d tokens earlier.
        """
        precision = "highest" if self.exact else "default"
        ops = replace(reference.layer_ops(precision), route=route)
        if self.routed:
            ops = replace(ops, experts=partial(routed_experts, Matmuls(self.exact)))
        ctx = ForwardContext(
            positions=row.positions,
            ops=ops,
            attention=_ChainAttention(row.positions, precision),
        )
        outputs = []
        previous = jnp.roll(row.hidden, 1, 0)
        embedded = model.embed(row.tokens, ctx)
        for depth in range(self.depths):
            ctx = replace(ctx, positions=row.positions + depth)
            previous = model.mtp(jnp.roll(embedded, -depth, 0), previous, ctx)
            outputs.append(jnp.roll(previous, depth, 0))
        return jnp.stack(outputs), ctx

    def __call__(self, model: Model, row: Packed) -> tuple[Float32[Array, ""], Metrics]:
        """Return the loss and its metrics.

        `acceptance_d` is how often depth d draws the target model's token, given the same noise.
        """
        balancing = LoadBalancing()
        predicted, ctx = self.chains(model, row, balancing.route)
        depths = jnp.arange(self.depths)
        hidden_size = predicted.shape[-1]
        # A draft counts if its chain starts at an emitted token and stays inside its example.
        started = jnp.stack([jnp.roll(row.emitted, depth) for depth in range(self.depths)])
        counted = started & (row.positions > depths[:, None]) & (jnp.roll(row.positions, -1) > 0)

        logits = self._logits(model, row, ctx)

        # Logits are large, so they are computed a block at a time, and again for the gradient.
        @jax.checkpoint
        def compare(block: tuple[Array, Array]) -> tuple[Array, Array]:
            start, block_predicted = block
            target = logits(lax.dynamic_slice_in_dim(row.hidden, start, BLOCK))
            drafted = logits(block_predicted.reshape(-1, hidden_size))
            drafted = drafted.reshape(self.depths, BLOCK, -1)
            noise = self.temperature * jax.random.gumbel(jax.random.key(start), target.shape)
            accepted = (drafted + noise).argmax(-1) == (target + noise).argmax(-1)
            return distance(target, drafted, self.temperature, self.variation), accepted

        def mean_by_depth(x: Shaped[Array, "depths *tokens"]) -> Float32[Array, " depths"]:
            total = jnp.where(counted, x.reshape(counted.shape), 0).sum(1)
            return total / jnp.maximum(counted.sum(1), 1)

        def weighted(x: Float32[Array, "depths *tokens"]) -> Float32[Array, ""]:
            return jnp.average(mean_by_depth(x), weights=_DEPTH_DECAY**depths)

        blocks = predicted.reshape(self.depths, -1, BLOCK, hidden_size).swapaxes(0, 1)
        distances, accepted = lax.map(compare, (jnp.arange(0, len(row.tokens), BLOCK), blocks))
        acceptance = mean_by_depth(accepted.swapaxes(0, 1))
        loss = weighted(distances.swapaxes(0, 1))
        metrics = {f"acceptance_{depth + 1}": acceptance[depth] for depth in range(self.depths)}
        total = loss + BALANCE_WEIGHT * balancing.loss / self.depths
        if self.regression:
            energy = jnp.square(row.hidden).sum(1)  # It is 0 for padding.
            errors = jnp.square(predicted - row.hidden).sum(2) / jnp.where(energy > 0, energy, 1)
            total += self.regression * weighted(errors)
        return total, {"loss": loss, **metrics}

    def _logits(self, model: Model, row: Packed, ctx: ForwardContext) -> Callable[[Array], Array]:
        """From hidden states to the logits of all tokens, or of the row's likeliest ones."""
        if self.vocab_size is None or self.vocab_size >= model.config.vocab_size:
            return partial(model.logits, ctx=ctx)

        def mass(hidden: Float32[Array, "L H"]) -> Float32[Array, " vocab"]:
            return jax.nn.softmax(model.logits(hidden, ctx)).sum(0)

        blocks = row.hidden.reshape(-1, BLOCK, row.hidden.shape[1])
        _, likeliest = lax.top_k(lax.map(mass, blocks).sum(0), self.vocab_size)
        table = ctx.ops.look_up(model.output_matrix, likeliest)
        return lambda hidden: ctx.ops.linear(hidden, table)


def distance(
    target: Float32[Array, "#*rows vocab"],
    drafted: Float32[Array, "*rows vocab"],
    temperature: float,
    variation_weight: float,
) -> Float32[Array, "*rows"]:
    """Blend total variation with KL divergence.

    Total variation is what lowers acceptance, but far from the target it has little gradient.
    """
    temperature = max(temperature, _MIN_TEMPERATURE)
    log_p = jax.nn.log_softmax(target / temperature)
    log_q = jax.nn.log_softmax(drafted / temperature)
    divergence = (jnp.exp(log_p) * (log_p - log_q)).sum(-1)
    variation = jnp.abs(jnp.exp(log_p) - jnp.exp(log_q)).sum(-1) / 2
    return variation_weight * variation + (1 - variation_weight) * divergence
