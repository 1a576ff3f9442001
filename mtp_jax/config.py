"""A model's sizes and settings, read from a published `config.json`.

The text model's settings may be at the top level, or nested under `text_config`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mtp_jax.errors import InputError, require_bool, require_choice, require_int, require_real
from mtp_jax.utils.json_fields import optional_object, without_nulls

_HYBRID_TYPES = "qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"
# The same model with parts left out, and the class that transformers has for each.
_ATTENTION_ONLY_TYPES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
MODEL_TYPES = (*_HYBRID_TYPES, *_ATTENTION_ONLY_TYPES)
QUANTIZATION_KEYS = "quantization_config", "compression_config"  # The second is the older name.

# Settings that would change the maths, with the values that this implementation follows.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu",),
    "attention_bias": (False,),
    "mtp_use_dedicated_embeddings": (False,),
    "mtp_num_hidden_layers": (0, 1),
}
_FIXED_IN_HYBRIDS = {"attn_output_gate": (True,), "output_gate_type": ("swish", "silu")}
_FIXED_IN_ATTENTION_ONLY = {
    "attn_output_gate": (False,),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "dual_chunk_attention_config": (None,),
}
_NO_DELTANET: dict[str, Any] = {
    "key_heads": 0,
    "value_heads": 0,
    "key_dim": 0,
    "value_dim": 0,
    "conv_width": 1,
}
_MAX_LAYERS = 1024
MAX_EXPERTS = 4096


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
class Llama3Scaling:
    """Llama 3.1's context extension. The last two count turns over the original context."""

    factor: float
    original_length: int
    slow_turns: float
    fast_turns: float


@dataclass(frozen=True)
class Rope:
    """A rotary embedding. `ModelConfig` has the same three fields."""

    rotary_dim: int
    rope_theta: float
    rope_scaling: Yarn | Llama3Scaling | None


@dataclass(frozen=True)
class Mixture:
    """The sizes of a mixture-of-experts MLP."""

    experts: int
    experts_per_token: int
    expert_width: int
    shared_width: int
    renormalise: bool  # Whether the chosen experts' routing weights are scaled to add up to 1.

    def share_chosen(self, tokens: int) -> float:
        """The share of the experts that so many tokens choose, if each chooses at random."""
        return 1 - (1 - self.experts_per_token / self.experts) ** tokens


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
    rope_scaling: Yarn | Llama3Scaling | None
    output_gate: bool  # Whether attention has one.
    qk_norm: bool  # Whether it normalises each query and key.
    plain_gains: bool  # Whether a checkpoint stores each norm's gain, and not the gain less 1.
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
    # Whether a checkpoint with this config usually has an MTP head.
    expects_head: bool = field(compare=False)
    # Whether there is one. The loader sets it, as Qwen3-Next's config does not say.
    has_head: bool = True
    # The head's experts, if they are not as many as the last layer's. The loader sets it, since
    # pruning often spares the head, and no config says so.
    head_experts: int | None = None
    # If the KV cache is in FP8, the scales of the keys and of the values for each layer, and then
    # for the head. The loader sets them.
    kv_scales: tuple[tuple[float, float], ...] | None = None
    # Whether the cache also keeps the experts that each token chose. The loader sets it.
    records_routes: bool = False

    @property
    def mixture(self) -> Mixture | None:
        return next((mlp for mlp in self.mlps if isinstance(mlp, Mixture)), None)

    @property
    def num_layers(self) -> int:
        return len(self.full_attention)

    def mlp_of(self, layer: int) -> Mixture | int:
        """The MTP head's one layer has the index `num_layers`, and an MLP like the last layer's."""
        if layer < self.num_layers:
            return self.mlps[layer]
        last = self.mlps[-1]
        return (
            replace(last, experts=self.head_experts or last.experts)
            if isinstance(last, Mixture)
            else last
        )

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer is a DeltaNet."""
        return not all(self.full_attention)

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
    hybrid = model_type in _HYBRID_TYPES
    _require_fixed(text, _FIXED | (_FIXED_IN_HYBRIDS if hybrid else _FIXED_IN_ATTENTION_ONLY))
    if not hybrid:
        text = _attention_only_settings(text, model_type)
    query_heads, kv_heads = _grouped_heads(text, "num_attention_heads", "num_key_value_heads")
    head_dim = _size(text, "head_dim")
    layers = require_int("num_hidden_layers", text.get("num_hidden_layers"), 1, _MAX_LAYERS)
    rope = parse_rope(text, head_dim, usual_fraction=0.25 if hybrid else 1)
    if not hybrid and rope.rotary_dim != head_dim:
        raise InputError(f"partial_rotary_factor is not supported with model_type={model_type!r}")
    context = _size(text, "max_position_embeddings")
    if isinstance(yarn := rope.rope_scaling, Yarn):
        context = max(context, int(yarn.factor * yarn.original_length))
    tied = published.get("tie_word_embeddings", text.get("tie_word_embeddings")) or False
    return ModelConfig(
        model_type=model_type.removesuffix("_text"),
        vocab_size=_size(text, "vocab_size"),
        hidden_size=_size(text, "hidden_size"),
        full_attention=_full_attention(text, layers, hybrid),
        mlps=tuple(_mlp(text, model_type, layer) for layer in range(layers)),
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rotary_dim=rope.rotary_dim,
        rope_theta=rope.rope_theta,
        rope_scaling=rope.rope_scaling,
        output_gate=hybrid,
        qk_norm=model_type != "llama",
        plain_gains=not hybrid,
        **(_deltanet_sizes(text) if hybrid else _NO_DELTANET),
        norm_eps=require_real("rms_norm_eps", text.get("rms_norm_eps", 1e-6), 0),
        context_length=context,
        tied_embeddings=require_bool("tie_word_embeddings", tied),
        quantization=next(filter(None, (_section(text, key) for key in QUANTIZATION_KEYS)), {}),
        expects_head=hybrid or bool(text.get("mtp_num_hidden_layers")),
    )


def parse_rope(text: Mapping[str, Any], head_dim: int, usual_fraction: float) -> Rope:
    rope = {**text, **_section(text, "rope_parameters"), **_section(text, "rope_scaling")}
    fraction = rope.get("partial_rotary_factor", usual_fraction)
    rotary_dim = int(head_dim * require_real("partial_rotary_factor", fraction, 0, 1))
    if rotary_dim % 2 or not rotary_dim:
        raise InputError("head_dim x partial_rotary_factor must be a positive even number")
    scaling = _rope_scaling(rope, _size(text, "max_position_embeddings"))
    theta = require_real("rope_theta", rope.get("rope_theta"), 1, above=True)
    return Rope(rotary_dim, theta, scaling)


def _section(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    return without_nulls(optional_object(settings, key))


def _size(text: Mapping[str, Any], key: str) -> int:
    return require_int(key, text.get(key), 1)


def _require_fixed(text: Mapping[str, Any], fixed: Mapping[str, tuple[Any, ...]]) -> None:
    for key, allowed in fixed.items():
        if text.get(key, allowed[0]) not in allowed:
            raise InputError(f"{key}={text[key]!r:.60} is not supported")


def _attention_only_settings(text: dict[str, Any], model_type: str) -> dict[str, Any]:
    """Add transformers' defaults for the settings that older configs leave out."""
    # Drafters and classifiers have these model types too.
    _require_fixed(text, {"architectures": ([_ATTENTION_ONLY_TYPES[model_type]],)})
    defaults = {"rope_theta": 10_000, "head_dim": 128}
    if model_type == "llama":
        # In `qwen3` a window counts only with `use_sliding_window`.
        _require_fixed(text, {"sliding_window": (None,)})
        heads = _size(text, "num_attention_heads")
        defaults["num_key_value_heads"] = heads
        defaults["head_dim"] = _size(text, "hidden_size") // heads
    return defaults | text


def _grouped_heads(text: Mapping[str, Any], heads: str, groups: str) -> tuple[int, int]:
    if _size(text, heads) % _size(text, groups):
        raise InputError(f"{heads} must be a multiple of {groups}")
    return _size(text, heads), _size(text, groups)


def _deltanet_sizes(text: Mapping[str, Any]) -> dict[str, Any]:
    value_heads, key_heads = _grouped_heads(text, "linear_num_value_heads", "linear_num_key_heads")
    conv_width = require_int("linear_conv_kernel_dim", text.get("linear_conv_kernel_dim"), 2, 64)
    return {
        "key_heads": key_heads,
        "value_heads": value_heads,
        "key_dim": _size(text, "linear_key_head_dim"),
        "value_dim": _size(text, "linear_value_head_dim"),
        "conv_width": conv_width,
    }


def _full_attention(text: Mapping[str, Any], layers: int, hybrid: bool) -> tuple[bool, ...]:
    if "layer_types" not in text:
        interval = text.get("full_attention_interval", 4) if hybrid else 1
        every = require_int("full_attention_interval", interval, 1)
        return tuple((layer + 1) % every == 0 for layer in range(layers))
    kinds = text["layer_types"]
    known = ("linear_attention", "full_attention") if hybrid else ("full_attention",)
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
    experts = require_int("num_experts", text.get("num_experts"), 1, MAX_EXPERTS)
    routed = require_int("num_experts_per_tok", text.get("num_experts_per_tok"), 1, experts)
    width = require_int("moe_intermediate_size", text.get("moe_intermediate_size"), 1)
    shared_key = "shared_expert_intermediate_size"
    shared_width = require_int(shared_key, text.get(shared_key), 1)
    return Mixture(experts, routed, width, shared_width, renormalise)


def _rope_scaling(rope: Mapping[str, Any], context: int) -> Yarn | Llama3Scaling | None:
    kind = rope.get("type", rope.get("rope_type", "default"))
    unscaled = "default", "mrope"
    if require_choice("rope_type", kind, (*unscaled, "yarn", "llama3")) in unscaled:
        return None

    def positive(key: str, default: float | None) -> float:
        return require_real(key, rope.get(key, default), 0, above=True)

    key = "original_max_position_embeddings"
    original = require_int(key, rope.get(key, context), 1)
    if kind == "llama3":
        slow = positive("low_freq_factor", None)
        fast = require_real("high_freq_factor", rope.get("high_freq_factor"), slow, above=True)
        return Llama3Scaling(positive("factor", None), original, slow, fast)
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
