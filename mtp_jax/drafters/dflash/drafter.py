"""The DFlash network. The engine and training run the same code, with other operations.

A few of the target model's layers are projected to one vector for each token, from which every
layer here makes its cached keys and values. A block is the last token emitted and then mask tokens.
It attends to that cache and to itself, and a mask's output predicts the token at its own position.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.drafters.block import BlockContext, BlockDrafter, CacheContext, Operations
from mtp_jax.drafters.dflash.config import ID_OFFSETS, OUTPUT_MATRIX, DFlashConfig
from mtp_jax.drafters.interface import Draft, DraftContext
from mtp_jax.limits import MAX_BLOCK_DRAFTS
from mtp_jax.model.rotary import turns
from mtp_jax.ops.attention_gates import rotate
from mtp_jax.ops.dense import look_up, no_fma, tree_sum

Params = dict[str, Any]
"""The tensors, under their published names."""
PREDECESSORS = "candidate_selector.predecessor_codebook"
SUCCESSORS = "candidate_selector.successor_codebook"
SELECTOR = "candidate_selector.hidden_projection.weight"


class Candidates(NamedTuple):
    """The best tokens at each position of a block, among which DFlash 2's selector chooses."""

    ids: Int32[Array, "B k top"]
    logits: Float32[Array, "B k top"]
    successors: Float32[Array, "B k top rank"]  # Each one's vector, times that of its position.


class DFlashDrafter(BlockDrafter):
    def __init__(self, config: DFlashConfig, params: Params | None = None) -> None:
        self.config = config
        self.params = params
        self.target_layer_ids = config.target_layer_ids
        self.cache_shape = len(config.windows), config.kv_heads, config.head_dim
        self.max_drafts = min(config.block_size - 1, MAX_BLOCK_DRAFTS)

    def keys_values(self, params: Params, context: CacheContext) -> list[tuple[Array, Array]]:
        config = self.config
        ops = context.ops
        # The authors take transformers' hidden states, the last of which follows the final norm.
        layers = [
            context.hidden if layer + 1 == config.target_layers else context.layers[:, index]
            for index, layer in enumerate(config.target_layer_ids)
        ]
        (x,) = ops.linears(jnp.concatenate(layers, axis=1), params["fc.weight"])
        x = ops.norm(x, params["hidden_norm.weight"], config.norm_eps)
        entries = []
        for number in range(len(config.windows)):
            weights = _within(params, f"layers.{number}.self_attn.")
            k, v = ops.linears(x, weights["k_proj.weight"], weights["v_proj.weight"])
            k = self._normed_and_rotated(k, weights["k_norm.weight"], context.positions, ops)
            entries.append((k, v.reshape(k.shape)))
        return entries

    def outputs(self, params: Params, context: BlockContext) -> Float32[Array, "B k H"]:
        """The hidden states from which the drafts' logits are made."""
        config = self.config
        ops = context.ops
        masks = jnp.full((len(context.token), context.k), config.mask_token_id)
        stream = context.embed(jnp.concatenate([context.token[:, None], masks], axis=1))
        stream = no_fma(stream * config.embedding_scale)
        for number in range(len(config.windows)):
            weights = _within(params, f"layers.{number}.")
            x = ops.norm(stream, weights["input_layernorm.weight"], config.norm_eps)
            x, finish = self._convolved(x, _within(weights, "attention_conv."), ops)
            stream += finish(self._attention(x, _within(weights, "self_attn."), number, context))
            x = ops.norm(stream, weights["post_attention_layernorm.weight"], config.norm_eps)
            x, finish = self._convolved(x, _within(weights, "mlp_conv."), ops)
            matrices = (weights[f"mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
            stream += finish(ops.mlp(x, *matrices))
        predicting = stream[:, :-1] if config.from_anchor else stream[:, 1:]
        return ops.norm(predicting, params["norm.weight"], config.norm_eps)

    def scaled(self, logits: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        cap = self.config.logit_cap
        logits *= self.config.logit_scale
        return cap * jnp.tanh(logits / cap) if cap else logits

    def draft_block(self, params: Params, state: Any, context: BlockContext) -> Array | Candidates:
        hidden = self.outputs(params, context)
        if self.config.has_own_vocabulary:
            (own,) = context.ops.linears(hidden, params[OUTPUT_MATRIX])
            tokens = jnp.arange(own.shape[-1]) + params[ID_OFFSETS].astype(jnp.int32)
            nothing = jnp.full((*own.shape[:-1], self.config.vocab_size), -jnp.inf)
            logits = nothing.at[..., tokens].set(self.scaled(own))
        else:
            logits = self.scaled(context.logits(hidden))
        if self.config.additions is None:
            return logits
        best, ids = context.top_k(logits, self.config.additions.selector_top_k)
        (projected,) = context.ops.linears(hidden, params[SELECTOR])
        return Candidates(ids, best, look_up(params[SUCCESSORS], ids) * projected[:, :, None])

    def draft(self, params: Params, state: Array | Candidates, context: DraftContext) -> Draft:
        """The selector scores each candidate as a successor of the draft before it."""
        if not isinstance(state, Candidates):
            return super().draft(params, state, context)
        ids, logits, successors = (part[:, context.depth] for part in state)
        predecessor = look_up(params[PREDECESSORS], context.token)
        scores = logits + tree_sum(successors * predecessor[:, None])[..., 0]
        nothing = jnp.full((len(ids), self.config.vocab_size), -jnp.inf)
        return Draft(nothing.at[jnp.arange(len(ids))[:, None], ids].set(scores))

    def _attention(
        self, x: Float32[Array, "B W H"], weights: Params, number: int, context: BlockContext
    ) -> Float32[Array, "B W H"]:
        config = self.config
        ops = context.ops
        positions = context.position[:, None] + jnp.arange(x.shape[1])
        q, k, v = ops.linears(x, *(weights[f"{name}_proj.weight"] for name in "qkv"))
        q = self._normed_and_rotated(q, weights["q_norm.weight"], positions, ops)
        k = self._normed_and_rotated(k, weights["k_norm.weight"], positions, ops)
        causal = config.causal[number]
        out = context.attend(number, q, k, v.reshape(k.shape), causal, config.windows[number])
        return ops.linears(out.reshape(*positions.shape, -1), weights["o_proj.weight"])[0]

    def _normed_and_rotated(
        self,
        x: Float32[Array, "*rows width"],
        gain: Float32[Array, " D"],
        positions: Int32[Array, "*rows"],
        ops: Operations,
    ) -> Float32[Array, "*rows heads D"]:
        heads = ops.norm(x.reshape(positions.size, -1, len(gain)), gain, self.config.norm_eps)
        rotated = rotate(heads, turns(positions.ravel(), self.config.rope))
        return rotated.reshape(*positions.shape, -1, len(gain))

    def _convolved(
        self, x: Float32[Array, "B W H"], weights: Params, ops: Operations
    ) -> tuple[Float32[Array, "B W H"], Callable[[Array], Array]]:
        """Convolve a sublayer's input, and return the function that convolves its output.

        Each tap's weight is a constant for the channel, plus a term that `x` gives to its group.
        """
        more = self.config.additions
        if more is None:
            return x, lambda same: same
        (terms,) = ops.linears(x, weights["kernel_projection.weight"])
        terms = terms.reshape(*x.shape[:2], 2, more.conv_taps, -1)
        kernels = weights["base_kernel"] + jnp.repeat(terms, more.conv_group, axis=-1)
        return _convolution(x, kernels[:, :, 0]), lambda y: _convolution(y, kernels[:, :, 1])


def _convolution(
    x: Float32[Array, "B W H"], kernel: Float32[Array, "B W taps H"]
) -> Float32[Array, "B W H"]:
    """Tap t weighs the position t earlier in the block."""
    total = jnp.zeros_like(x)
    for tap in range(kernel.shape[2]):
        earlier = jnp.pad(x, ((0, 0), (tap, 0), (0, 0)))[:, : x.shape[1]]
        total += no_fma(kernel[:, :, tap] * earlier)
    return total


def _within(params: Params, prefix: str) -> Params:
    return {name.removeprefix(prefix): x for name, x in params.items() if name.startswith(prefix)}
