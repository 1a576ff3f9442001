"""A model's sizes and settings, read from a published `config.json`.

The text model's settings may be at the top level, or nested under `text_config`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mtp_jax.errors import InputError, require_bool, require_choice, require_int, require_real
from mtp_jax.utils.json_fields import optional_object, without_nulls

MODEL_TYPES = ("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")

# Settings that would change the maths, with the values that this implementation follows.
_FIXED = {
    "hidden_act": ("silu",),
    "attention_bias": (False,),
    "attn_output_gate": (True,),
    "output_gate_type": ("swish", "silu"),
    "mtp_use_dedicated_embeddings": (False,),
    "mtp_num_hidden_layers": (0, 1),
}
_MAX_LAYERS = 1024
_MAX_EXPERTS = 4096


@dataclass(frozen=True)
class Yarn:
    """YaRN context extension (arXiv 2309.00071)."""

    factor: float
    original_length: int
    attention_factor: float
    beta_fast: float
    beta_slow: float
    truncate: bool


@dataclass(frozen=True)
class Rope:
    """A rotary embedding. `ModelConfig` has the same three fields."""

    rotary_dim: int
    rope_theta: float
    yarn: Yarn | None


@dataclass(frozen=True)
class Mixture:
    """The sizes of a mixture-of-experts MLP."""

    experts: int
    experts_per_token: int
    expert_width: int
    shared_width: int
    renormalise: bool  # Whether the chosen experts' routing weights are scaled to add up to 1.


@dataclass(frozen=True)
class ModelConfig:
    """Everything that fixes a model's shapes and maths. It is hashable, to be a static argument."""

    model_type: str
    vocab_size: int
    hidden_size: int
    full_attention: tuple[bool, ...]  # For each layer: full attention, or else Gated DeltaNet.
    mlps: tuple[Mixture | int, ...]  # For each layer: a mixture, or the width of a dense MLP.
    query_heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    rope_theta: float
    yarn: Yarn | None
    # The next five describe the Gated DeltaNet layers.
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    norm_eps: float
    context_length: int
    tied_embeddings: bool
    # The `quantization_config` as published, which `mtp_jax.quant` interprets. It is left out of
    # comparisons, because a program is keyed by the formats that its weights really have.
    quantization: Mapping[str, Any] = field(compare=False)
    # Whether there is an MTP head. The loader sets it, as Qwen3-Next's config does not say.
    has_head: bool = True
    # If the KV cache is in FP8, the scales of the keys and of the values for each layer, and then
    # for the head. The loader sets them.
    kv_scales: tuple[tuple[float, float], ...] | None = None

    @property
    def num_layers(self) -> int:
        return len(self.full_attention)

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


def text_settings(published: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the text model, with those left unset or null taken from the top level."""
    nested = _section(published, "text_config")
    return without_nulls(published) | nested


def parse_config(published: Mapping[str, Any]) -> ModelConfig:
    """Read the contents of a `config.json`; an InputError names whatever is wrong."""
    model_type = require_choice("model_type", published.get("model_type"), MODEL_TYPES)
    text = text_settings(published)
    for key, allowed in _FIXED.items():
        if text.get(key, allowed[0]) not in allowed:
            raise InputError(f"{key}={text[key]!r:.60} is not supported")

    def size(key: str) -> int:
        return require_int(key, text.get(key), 1)

    for heads, groups in [
        ("num_attention_heads", "num_key_value_heads"),
        ("linear_num_value_heads", "linear_num_key_heads"),
    ]:
        if size(heads) % size(groups):
            raise InputError(f"{heads} must be a multiple of {groups}")

    layers = require_int("num_hidden_layers", text.get("num_hidden_layers"), 1, _MAX_LAYERS)
    rope = parse_rope(text, size("head_dim"), usual_fraction=0.25)
    context = size("max_position_embeddings")
    yarn = rope.yarn
    tied = published.get("tie_word_embeddings", text.get("tie_word_embeddings")) or False
    return ModelConfig(
        model_type=model_type.removesuffix("_text"),
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        full_attention=_full_attention(text, layers),
        mlps=tuple(_mlp(text, model_type, layer) for layer in range(layers)),
        query_heads=size("num_attention_heads"),
        kv_heads=size("num_key_value_heads"),
        head_dim=size("head_dim"),
        rotary_dim=rope.rotary_dim,
        rope_theta=rope.rope_theta,
        yarn=yarn,
        key_heads=size("linear_num_key_heads"),
        value_heads=size("linear_num_value_heads"),
        key_dim=size("linear_key_head_dim"),
        value_dim=size("linear_value_head_dim"),
        conv_width=require_int("linear_conv_kernel_dim", text.get("linear_conv_kernel_dim"), 2, 64),
        norm_eps=require_real("rms_norm_eps", text.get("rms_norm_eps", 1e-6), 0),
        context_length=max(context, int(yarn.factor * yarn.original_length)) if yarn else context,
        tied_embeddings=require_bool("tie_word_embeddings", tied),
        quantization=_section(text, "quantization_config"),
    )


def parse_rope(text: Mapping[str, Any], head_dim: int, usual_fraction: float) -> Rope:
    rope = {**text, **_section(text, "rope_parameters"), **_section(text, "rope_scaling")}
    fraction = rope.get("partial_rotary_factor", usual_fraction)
    rotary_dim = int(head_dim * require_real("partial_rotary_factor", fraction, 0, 1))
    if rotary_dim % 2 or not rotary_dim:
        raise InputError("head_dim x partial_rotary_factor must be a positive even number")
    context = require_int("max_position_embeddings", text.get("max_position_embeddings"), 1)
    yarn = _yarn(rope, context)
    return Rope(rotary_dim, require_real("rope_theta", rope.get("rope_theta"), 1, above=True), yarn)


def _section(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    return without_nulls(optional_object(settings, key))


def _full_attention(text: Mapping[str, Any], layers: int) -> tuple[bool, ...]:
    if "layer_types" not in text:
        every = require_int("full_attention_interval", text.get("full_attention_interval", 4), 1)
        return tuple((layer + 1) % every == 0 for layer in range(layers))
    kinds = text["layer_types"]
    known = ("linear_attention", "full_attention")
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise InputError(f"layer_types must list num_hidden_layers={layers} layers")
    return tuple(require_choice("layer_types", kind, known) == "full_attention" for kind in kinds)


def _mlp(text: Mapping[str, Any], model_type: str, layer: int) -> Mixture | int:
    sparse = "moe" in model_type
    renormalise = True
    if model_type == "qwen3_next":  # Only this family can mix dense and sparse layers.
        step = require_int("decoder_sparse_step", text.get("decoder_sparse_step", 1), 1)
        dense = text.get("mlp_only_layers", [])
        if not isinstance(dense, list):
            raise InputError(f"mlp_only_layers must be a list, not {dense!r:.60}")
        sparse = text.get("num_experts") != 0 and layer not in dense and (layer + 1) % step == 0
        renormalise = require_bool("norm_topk_prob", text.get("norm_topk_prob", True))
    if not sparse:
        return require_int("intermediate_size", text.get("intermediate_size"), 1)
    experts = require_int("num_experts", text.get("num_experts"), 1, _MAX_EXPERTS)
    routed = require_int("num_experts_per_tok", text.get("num_experts_per_tok"), 1, experts)
    width = require_int("moe_intermediate_size", text.get("moe_intermediate_size"), 1)
    shared_key = "shared_expert_intermediate_size"
    shared_width = require_int(shared_key, text.get(shared_key), 1)
    return Mixture(experts, routed, width, shared_width, renormalise)


def _yarn(rope: Mapping[str, Any], context: int) -> Yarn | None:
    kind = rope.get("type", rope.get("rope_type", "default"))
    if require_choice("rope_type", kind, ("default", "mrope", "yarn")) != "yarn":
        return None

    def positive(key: str, default: float | None) -> float:
        return require_real(key, rope.get(key, default), 0, above=True)

    key = "original_max_position_embeddings"
    original = require_int(key, rope.get(key, context), 1)
    factor = require_real("factor", rope.get("factor", context / original), 1, 2**31 / original)
    scale = 1 + 0.1 * math.log(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        numerator = 1 + (scale - 1) * positive("mscale", None)
        denominator = 1 + (scale - 1) * positive("mscale_all_dim", None)
        scale = numerator / denominator
    return Yarn(
        factor=factor,
        original_length=original,
        attention_factor=positive("attention_factor", scale),
        beta_fast=positive("beta_fast", 32),
        beta_slow=positive("beta_slow", 1),
        truncate=require_bool("truncate", rope.get("truncate", True)),
    )
