"""The loss on which a DFlash drafter is trained: how far its blocks are from the target model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.config import ModelConfig
from mtp_jax.drafters.block import BlockContext, CacheContext, Operations, over_leading_axes
from mtp_jax.drafters.dflash.config import DFlashConfig
from mtp_jax.drafters.dflash.drafter import PREDECESSORS, SELECTOR, SUCCESSORS, DFlashDrafter
from mtp_jax.limits import BLOCK
from mtp_jax.model import reference
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.network import Model, Weights, assemble
from mtp_jax.ops.attention import Span
from mtp_jax.training.backbone_loss import Metrics
from mtp_jax.training.head_loss import Packed, distance

PREFIX = "dflash."
"""The drafter's tensors stand among the target model's weights under this prefix."""
_TOKENS_PER_ANCHOR = 4
_ANCHORS_AT_ONCE = BLOCK // _TOKENS_PER_ANCHOR
_VARIATION = 0.5


class Models(NamedTuple):
    target: Model
    drafter: dict[str, Any]

    @staticmethod
    def of(config: ModelConfig, weights: Weights) -> "Models":
        own = {
            path.removeprefix(PREFIX): x for path, x in weights.items() if path.startswith(PREFIX)
        }
        return Models(assemble(config, weights), own)


@dataclass(frozen=True)
class _BlockAttention:
    """Many blocks of one row at once. Each sees its own example up to its anchor, and itself."""

    cache: list[tuple[Array, Array]]
    anchors: Int32[Array, " A"]
    positions: Int32[Array, " T"]
    precision: str

    def __call__(
        self, layer: int, q: Array, k: Array, v: Array, causal: bool, window: int | None
    ) -> Array:
        blocks, width, _, head_dim = q.shape
        keys, values = self.cache[layer]
        span = Span(None if window is None else window - 1, 0 if causal else (window or width) - 1)
        anchors = self.anchors[:, None, None]
        offsets = jnp.arange(width)
        index = jnp.arange(len(keys))
        in_example = (index < anchors) & (index >= anchors - self.positions[anchors])
        sees_cache = in_example & span.sees(anchors + offsets[:, None], index)
        sees_block = jnp.broadcast_to(span.sees(offsets[:, None], offsets), (blocks, width, width))
        grouped = q.reshape(blocks, width, k.shape[2], -1, head_dim) * head_dim**-0.5
        cached = reference.einsum("awghd,tgd->ghawt", grouped, keys, self.precision)
        own = reference.einsum("awghd,augd->ghawu", grouped, k, self.precision)
        visible = jnp.concatenate([sees_cache, sees_block], axis=-1)
        weights = jax.nn.softmax(jnp.concatenate([cached, own], axis=-1), where=visible)
        out = reference.einsum("ghawt,tgd->awghd", weights[..., :-width], values, self.precision)
        out += reference.einsum("ghawu,augd->awghd", weights[..., -width:], v, self.precision)
        return out.reshape(q.shape)


@dataclass(frozen=True)
class BlockLoss:
    """Drafts a block from one token in every four, called an anchor, and scores all its drafts."""

    config: DFlashConfig
    temperature: float = 1.0
    exact: bool = True

    def outputs(
        self, models: Models, row: Packed, anchors: Int32[Array, " A"]
    ) -> tuple[Float32[Array, "A k H"], ForwardContext]:
        """What the engine's drafter computes when the token at an anchor has just been emitted."""
        drafter = DFlashDrafter(self.config)
        precision = "highest" if self.exact else "default"
        ctx = ForwardContext(row.positions, reference.layer_ops(precision))
        ops = Operations(ctx.ops)
        states = row.hidden.reshape(len(row.tokens), -1, self.config.hidden_size)
        read = CacheContext(row.tokens, row.positions, states[:, 1:], states[:, 0], ops)
        cache = drafter.keys_values(models.drafter, read)
        context = BlockContext(
            k=drafter.max_drafts,
            token=row.tokens[anchors],
            position=row.positions[anchors],
            hidden=states[anchors - 1, 0],
            ops=ops,
            embed=over_leading_axes(lambda ids: models.target.embed(ids, ctx), 0),
            logits=over_leading_axes(lambda x: models.target.logits(x, ctx), 1),
            top_k=lax.top_k,
            attend=_BlockAttention(cache, anchors, row.positions, precision),
        )
        return drafter.outputs(models.drafter, context), ctx

    def __call__(self, models: Models, row: Packed) -> tuple[Float32[Array, ""], Metrics]:
        """`acceptance_d` is how often draft d is the target model's token, given the same noise."""
        anchors = _anchors(row, salt=models.drafter["norm.weight"])
        outputs, ctx = self.outputs(models, row, anchors)
        depths = jnp.arange(outputs.shape[1])
        # The index of the token before each draft, whose hidden state predicts the draft.
        before = jnp.minimum(anchors[:, None] + depths, len(row.tokens) - 2)
        in_example = row.positions[before + 1] == row.positions[anchors, None] + depths + 1
        counted = row.emitted[anchors, None] & in_example
        logits_of = over_leading_axes(lambda x: models.target.logits(x, ctx), 1)

        # Logits are large, so they are computed for a few blocks at a time, and again later.
        @jax.checkpoint
        def compare(part: tuple[Array, Array]) -> tuple[Array, Array]:
            hidden, places = part
            target = logits_of(row.hidden[places, : self.config.hidden_size])
            drafted = DFlashDrafter(self.config).scaled(logits_of(hidden))
            loss = distance(target, drafted, self.temperature, _VARIATION)
            if self.config.additions:
                drafted += _pair_scores(models.drafter, hidden, row.tokens[places], ctx)
                loss = (loss + distance(target, drafted, self.temperature, _VARIATION)) / 2
            noise = jax.random.gumbel(jax.random.key(places[0, 0]), target.shape[-1:])
            noise *= self.temperature
            return loss, (drafted + noise).argmax(-1) == (target + noise).argmax(-1)

        def mean_by_depth(x: Array) -> Float32[Array, " k"]:
            total = jnp.where(counted, x.reshape(counted.shape), 0).sum(0)
            return total / jnp.maximum(counted.sum(0), 1)

        parts = (x.reshape(-1, _ANCHORS_AT_ONCE, *x.shape[1:]) for x in (outputs, before))
        losses, accepted = lax.map(compare, tuple(parts))
        # An early draft counts for more, since all the later ones fall with it.
        loss = jnp.average(mean_by_depth(losses), weights=jnp.exp(-2 * depths / len(depths)))
        rates = enumerate(mean_by_depth(accepted), 1)
        return loss, {"loss": loss, **{f"acceptance_{depth}": rate for depth, rate in rates}}


def _anchors(row: Packed, salt: Float32[Array, " H"]) -> Int32[Array, " A"]:
    """Emitted tokens at random. `salt` is a weight, so a row gets others when it comes again."""
    seed = lax.bitcast_convert_type(lax.stop_gradient(salt), jnp.uint32).sum()
    is_useful: Bool[Array, " T"] = row.emitted & (row.positions > 0)
    order = jax.random.uniform(jax.random.key(seed), row.tokens.shape) + is_useful
    return lax.top_k(order, len(row.tokens) // _TOKENS_PER_ANCHOR)[1]


def _pair_scores(
    params: dict[str, Any],
    hidden: Float32[Array, "A k H"],
    previous: Int32[Array, "A k"],
    ctx: ForwardContext,
) -> Float32[Array, "A k vocab"]:
    """What DFlash 2's selector would add to each token's logit after the true previous token."""
    ops = Operations(ctx.ops)
    (projected,) = ops.linears(hidden, params[SELECTOR])
    return ops.linears(projected * params[PREDECESSORS][previous], params[SUCCESSORS])[0]
