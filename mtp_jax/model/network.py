"""The backbone and its multi-token-prediction (MTP) head."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.config import Mixture, ModelConfig
from mtp_jax.model.attention import Attention
from mtp_jax.model.basic import Linear, Norm, Table
from mtp_jax.model.context import Pass
from mtp_jax.model.deltanet import GatedDeltaNet
from mtp_jax.model.mlp import DenseMlp, MixtureMlp
from mtp_jax.ops.residual import Residual
from mtp_jax.ops.storage import Matrix

Weights = dict[str, Any]
"""A model's arrays, FP8 ones as `Fp8Weight`, by dotted path: how they are loaded and jitted."""


class Layer(nnx.Module):
    """A mixer and an MLP on the residual stream. The head's layer follows the backbone's last."""

    def __init__(self, config: ModelConfig, layer: int, rngs: nnx.Rngs) -> None:
        hidden = config.hidden_size
        mlp = (*config.mlps, config.mlps[-1])[layer]
        self.layer = layer
        self.full_attention = (*config.full_attention, True)[layer]
        self.input_layernorm = Norm(hidden, config.norm_eps)
        if self.full_attention:
            self.self_attn = Attention(config, layer, rngs)
        else:
            self.linear_attn = GatedDeltaNet(config, layer, rngs)
        self.post_attention_layernorm = Norm(hidden, config.norm_eps)
        self.mlp = (
            MixtureMlp(hidden, mlp, rngs)
            if isinstance(mlp, Mixture)
            else DenseMlp(hidden, mlp, rngs)
        )

    def __call__(self, stream: Residual, run: Pass) -> Residual:
        mixer = self.self_attn if self.full_attention else self.linear_attn
        with jax.named_scope("attention" if self.full_attention else "deltanet"):
            stream, x = self.input_layernorm.branch(stream, run)
            stream = run.add(self.layer, "mixer", stream, mixer(x, run))
        with jax.named_scope("mlp"):
            stream, x = self.post_attention_layernorm.branch(stream, run)
            return run.add(self.layer, "mlp", stream, self.mlp(x, run))


class Head(nnx.Module):
    """From token t and the hidden state at t - 1, a stand-in for the hidden state at t."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        hidden = config.hidden_size
        self.pre_fc_norm_embedding = Norm(hidden, config.norm_eps)
        self.pre_fc_norm_hidden = Norm(hidden, config.norm_eps)
        self.fc = Linear(2 * hidden, hidden, rngs)
        self.layers = nnx.List([Layer(config, config.num_layers, rngs)])
        self.norm = Norm(hidden, config.norm_eps)

    def __call__(
        self, embedded: Float32[Array, "T H"], previous: Float32[Array, "T H"], run: Pass
    ) -> Float32[Array, "T H"]:
        return self.norm(self.layers[0](self._merge(embedded, previous, run), run), run)

    def keys_values(
        self, embedded: Float32[Array, "T H"], previous: Float32[Array, "T H"], run: Pass
    ) -> tuple[Float32[Array, "T G D"], Float32[Array, "T G D"]]:
        """The head's cache entries, which need none of the rest of its one layer."""
        layer = self.layers[0]
        _, x = layer.input_layernorm.branch(self._merge(embedded, previous, run), run)
        return layer.self_attn.keys_values(x, run)

    def _merge(
        self, embedded: Float32[Array, "T H"], previous: Float32[Array, "T H"], run: Pass
    ) -> Float32[Array, "T H"]:
        halves = self.pre_fc_norm_embedding(embedded, run), self.pre_fc_norm_hidden(previous, run)
        return self.fc(jnp.concatenate(halves, axis=-1), run)


class Model(nnx.Module):
    """Qwen3-Next or Qwen3.5, text only. `model(tokens)` is the plain forward pass."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed_tokens = Table(rngs, config.vocab_size, config.hidden_size)
        self.layers = nnx.List([Layer(config, layer, rngs) for layer in range(config.num_layers)])
        self.norm = Norm(config.hidden_size, config.norm_eps)
        if not config.tied_embeddings:
            self.lm_head = Table(rngs, config.vocab_size, config.hidden_size)
        if config.has_head:
            self.mtp = Head(config, rngs)

    def __call__(self, tokens: Int32[Array, " T"]) -> Float32[Array, "T vocab"]:
        run = Pass(jnp.arange(len(tokens)))
        return self.logits(self.hidden(tokens, run), run)

    @jax.named_scope("embed")
    def embed(self, tokens: Int32[Array, " T"], run: Pass) -> Float32[Array, "T H"]:
        return run.embed(self.embed_tokens.weight.get_value(), tokens)

    def hidden(self, tokens: Int32[Array, " T"], run: Pass) -> Float32[Array, "T H"]:
        """The backbone's output after its final norm, which is what the head reads too."""
        x: Residual = self.embed(tokens, run)
        for layer in self.layers:
            x = layer(x, run)
        return self.norm(x, run)

    @jax.named_scope("logits")
    def logits(self, hidden: Float32[Array, "T H"], run: Pass) -> Float32[Array, "T vocab"]:
        return run.logits(hidden, self.output_matrix)

    @property
    def output_matrix(self) -> Matrix:
        table = self.embed_tokens if self.config.tied_embeddings else self.lm_head
        return table.weight.get_value()


def _by_path(model: nnx.Module) -> dict[str, Any]:
    flat = nnx.to_flat_state(nnx.state(model))
    return {".".join(map(str, path)): param.get_value() for path, param in flat}


@cache
def _skeleton(config: ModelConfig) -> Model:
    return nnx.eval_shape(lambda: Model(config, nnx.Rngs()))


def weight_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The shape of every weight, without allocating any."""
    return {path: leaf.shape for path, leaf in _by_path(_skeleton(config)).items()}


def initial_weights(config: ModelConfig, seed: int) -> Weights:
    """Float32 weights to start training from."""
    return _by_path(Model(config, nnx.Rngs(seed)))


def initial_head(config: ModelConfig, seed: int) -> Weights:
    return {f"mtp.{path}": x for path, x in _by_path(Head(config, nnx.Rngs(seed))).items()}


def assemble(config: ModelConfig, weights: Mapping[str, Any]) -> Model:
    """The model that holds `weights`. Meant to be called inside a jitted function."""
    graph, state = nnx.split(_skeleton(config))
    leaves = [weights[path] for path in weight_shapes(config)]
    return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), leaves))
