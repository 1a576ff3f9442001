"""The target model and its multi-token-prediction (MTP) head."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float32, Int32

from mtp_jax.config import ModelConfig
from mtp_jax.errors import InputError, require_int
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.layer_ops import route_top_k
from mtp_jax.model.layers import BareWeight, Layer, Linear, RmsNorm, run_layers
from mtp_jax.model.stacks import LayerCursor, places
from mtp_jax.ops.residual import Residual, materialize
from mtp_jax.quant import Matrix

Weights = dict[str, Any]
"""A model's weights by dotted path. In the engine, those of the layers are in `Stack`s."""


class MtpHead(nnx.Module):
    """Predicts the hidden state at position t from token t and the hidden state at t - 1."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        hidden = config.hidden_size
        self.number = config.num_layers
        self.pre_fc_norm_embedding = RmsNorm(hidden, config.norm_eps)
        self.pre_fc_norm_hidden = RmsNorm(hidden, config.norm_eps)
        self.fc = Linear(2 * hidden, hidden, rngs)
        self.layers = nnx.List([Layer(config, self.number, rngs)])
        self.norm = RmsNorm(hidden, config.norm_eps)

    def __call__(
        self, embedded: Float32[Array, "T H"], previous: Float32[Array, "T H"], ctx: ForwardContext
    ) -> Float32[Array, "T H"]:
        ctx = replace(ctx, layer=LayerCursor(self.number))
        stream = self._merge(embedded, previous, ctx)
        return self.norm(self.layers[0](stream, ctx), ctx)

    def keys_values(
        self, embedded: Float32[Array, "T H"], previous: Float32[Array, "T H"], ctx: ForwardContext
    ) -> tuple[Float32[Array, "T G D"], Float32[Array, "T G D"]]:
        """Compute only the head's KV cache entries, which need neither attention nor the MLP."""
        layer = self.layers[0]
        ctx = replace(ctx, layer=LayerCursor(self.number))
        _, x = layer.input_layernorm.pre_norm(self._merge(embedded, previous, ctx), ctx)
        return layer.self_attn.keys_values(x, ctx)

    def _merge(
        self, embedded: Float32[Array, "T H"], previous: Float32[Array, "T H"], ctx: ForwardContext
    ) -> Residual:
        """Normalise each input, and project the two side by side. One launch does both norms."""
        norms = self.pre_fc_norm_embedding, self.pre_fc_norm_hidden
        tokens, width = embedded.shape
        both = jnp.stack([embedded, previous], axis=1).reshape(-1, width)
        _, normed = ctx.ops.norm(both, jnp.zeros(width), norms[0].eps, for_matmuls=False)
        gain = 1 + jnp.concatenate([norm.weight.get_value() for norm in norms])
        return self.fc.as_residual(normed.reshape(tokens, -1) * gain, ctx)


class Activations(NamedTuple):
    """The result of `Model.activations`."""

    hidden: Float32[Array, "T H"]  # After the final norm.
    layers: Float32[Array, "T wanted H"]  # The residual stream after each layer that was asked for.
    routed_experts: Int32[Array, "T layers R"] | None  # Best first. A dense layer has zeros.


class Model(nnx.Module):
    """A model of any supported type, text only. `model(tokens)` is the reference forward pass."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed_tokens = BareWeight(rngs, config.vocab_size, config.hidden_size)
        self.layers = nnx.List([Layer(config, layer, rngs) for layer in range(config.num_layers)])
        self.norm = RmsNorm(config.hidden_size, config.norm_eps)
        if not config.tied_embeddings:
            self.lm_head = BareWeight(rngs, config.vocab_size, config.hidden_size)
        if config.has_head:
            self.mtp = MtpHead(config, rngs)

    def __call__(self, tokens: ArrayLike | Sequence[int]) -> Float32[Array, "T vocab"]:
        ids = self._checked(tokens)
        ctx = ForwardContext(jnp.arange(len(ids)))
        return self.logits(self.hidden(ids, ctx), ctx)

    def activations(
        self, tokens: ArrayLike | Sequence[int], layers: Sequence[int] = ()
    ) -> Activations:
        """What the reference forward pass computes for one sequence. Layers are counted from 0."""
        config, ids = self.config, self._checked(tokens)
        wanted = [require_int("a layer", layer, 0, config.num_layers - 1) for layer in layers]
        count = config.mixture.experts_per_token if config.mixture else 0
        routes = [jnp.zeros((len(ids), count), jnp.int32)] * config.num_layers

        def observe(layer: LayerCursor, name: str, value: Any) -> None:
            if name == "router_logits":
                routes[layer.first] = route_top_k(value, count)[1]

        ctx = ForwardContext(jnp.arange(len(ids)), observe=observe)
        hidden, streams = self.hidden_and_layers(ids, wanted, ctx)
        return Activations(hidden, streams, jnp.stack(routes, axis=1) if count else None)

    def _checked(self, tokens: Any) -> Int32[Array, " T"]:
        """The values of traced ids cannot be checked."""
        ids = tokens if isinstance(tokens, jax.Array) else np.asarray(tokens)
        if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
            raise InputError(f"tokens must be one sequence of ids, not {tokens!r:.60}")
        if not isinstance(ids, jax.core.Tracer):
            for extreme in (np.min(np.asarray(ids)), np.max(np.asarray(ids))):
                require_int("a token's id", int(extreme), 0, self.config.vocab_size - 1)
        return jnp.asarray(ids, jnp.int32)

    @jax.named_scope("embed")
    def embed(self, tokens: Int32[Array, " T"], ctx: ForwardContext) -> Float32[Array, "T H"]:
        table = self.embed_tokens.weight.get_value()
        rows, is_local = ctx.collectives.local_rows(tokens, table.shape[0])
        embedded = jnp.where(is_local[:, None], ctx.ops.look_up(table, rows), 0)
        return ctx.collectives.sum(embedded)

    def hidden(self, tokens: Int32[Array, " T"], ctx: ForwardContext) -> Float32[Array, "T H"]:
        """The hidden states after the final norm. The LM head and the MTP head both read these."""
        stream = run_layers(list(self.layers), self.embed(tokens, ctx), ctx)
        return self.norm(stream, ctx)

    def hidden_and_layers(
        self, tokens: Int32[Array, " T"], wanted: Sequence[int], ctx: ForwardContext
    ) -> tuple[Float32[Array, "T H"], Float32[Array, "T read H"]]:
        """Return `hidden`, and the residual stream after each of the `wanted` layers."""
        layers = list(self.layers)
        stream: Residual = self.embed(tokens, ctx)
        after = {}
        for first, end in pairwise(sorted({0, *(one + 1 for one in wanted), len(layers)})):
            stream = run_layers(layers, stream, ctx, range(first, end))
            if end - 1 in wanted:
                after[end - 1] = materialize(stream)
        hidden = self.norm(stream, ctx)
        if not wanted:
            return hidden, hidden[:, None][:, :0]
        # The barrier keeps XLA from fusing a drafter's arithmetic into the model's.
        return hidden, lax.optimization_barrier(jnp.stack([after[one] for one in wanted], axis=1))

    @jax.named_scope("logits")
    def logits(
        self, hidden: Float32[Array, "T H"], ctx: ForwardContext
    ) -> Float32[Array, "T vocab"]:
        return ctx.collectives.concatenate(ctx.ops.linear(hidden, self.output_matrix))

    @property
    def output_matrix(self) -> Matrix:
        table = self.embed_tokens if self.config.tied_embeddings else self.lm_head
        return table.weight.get_value()


def _by_path(model: nnx.Module) -> dict[str, Any]:
    flat = nnx.to_flat_state(nnx.state(model))
    return {".".join(map(str, path)): param.get_value() for path, param in flat}


@cache
def _abstract_model(config: ModelConfig) -> Model:
    return nnx.eval_shape(lambda: Model(config, nnx.Rngs()))


def weight_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The shape of every weight, without allocating any."""
    return {path: leaf.shape for path, leaf in _by_path(_abstract_model(config)).items()}


def initial_weights(config: ModelConfig, seed: int) -> Weights:
    """Float32 weights to start training from."""
    return _by_path(Model(config, nnx.Rngs(seed)))


def initial_head(config: ModelConfig, seed: int) -> Weights:
    """A new MTP head for a trained model. It starts out by mostly passing on the hidden state."""
    head = _by_path(MtpHead(config, nnx.Rngs(seed)))
    hidden = config.hidden_size
    head["fc.weight"] = 0.3 * (head["fc.weight"] + jnp.eye(hidden, 2 * hidden, hidden))
    return {
        f"mtp.{path}": 0.01 * x if "o_proj" in path or "down_proj" in path else x
        for path, x in head.items()
    }


def assemble(config: ModelConfig, weights: Mapping[str, Any]) -> Model:
    """Build the model that holds `weights`. Call it inside a jitted function.

    Each layer holds the whole of a stack, and `run_layers` picks out its weight.
    """
    graph, state = nnx.split(_abstract_model(config))
    stacks = {path: key for path, (key, _) in places(weights).items()}
    leaves = [weights[stacks.get(path, path)] for path in weight_shapes(config)]
    return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), leaves))


def assemble_part(config: ModelConfig, weights: Mapping[str, Any]) -> Model:
    """A model of which only the modules that have these weights can be run."""
    return assemble(config, dict.fromkeys(weight_shapes(config)) | dict(weights))
