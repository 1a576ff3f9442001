"""The `config.json` that a GGUF file's metadata stands for."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mtp_jax.checkpoint.gguf.reader import GgufModel
from mtp_jax.config import parse_rope
from mtp_jax.errors import InputError, require_int, require_real
from mtp_jax.model.rotary import frequencies

ROPE_FACTORS = "rope_freqs.weight"
# For each architecture, the model type and the class that transformers has for it.
_ARCHITECTURES = {
    "qwen35": ("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen35moe": ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
    "qwen3next": ("qwen3_next", "Qwen3NextForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "llama": ("llama", "LlamaForCausalLM"),
}
_RENAMED = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_RENAMED_IN_HYBRIDS = {
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_YARN = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_UNUSED = "vocab_size", "rope.dimension_sections", "rope.scaling.finetuned"
# Any other key may change the maths, unless it has one of these values.
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_gating_func": (1,),  # Softmax.
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "rope.scaling.factor": (0, 1),
}


def published_config(model: GgufModel) -> dict[str, Any]:
    """Raises an InputError for a model whose maths may differ from ours."""
    architecture = model.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in _ARCHITECTURES:
        raise InputError(
            f"its architecture is {architecture!r:.40}, and not one of {', '.join(_ARCHITECTURES)}"
        )
    prefix = f"{architecture}."
    keys = {k.removeprefix(prefix): x for k, x in model.metadata.items() if k.startswith(prefix)}
    is_hybrid = architecture not in ("llama", "qwen3")
    _refuse_dialects(model, keys)

    model_type, class_name = _ARCHITECTURES[architecture]
    config: dict[str, Any] = {"model_type": model_type, "architectures": [class_name]}
    config |= _take(keys, _RENAMED | (_RENAMED_IN_HYBRIDS if is_hybrid else {}))
    if (table := model.tensors.get("token_embd.weight")) is None:
        raise InputError("it has no tensor token_embd.weight, so it is not a whole model")
    config["vocab_size"] = table.shape[0]
    config["tie_word_embeddings"] = "output.weight" not in model.tensors
    blocks = _size(keys, "block_count")
    layers = blocks - require_int("nextn_predict_layers", keys.pop("nextn_predict_layers", 0), 0, 1)
    config["num_hidden_layers"] = layers
    config["mtp_num_hidden_layers"] = int(model.has_head)
    heads = require_int("attention.head_count", config.get("num_attention_heads"), 1)
    hidden = require_int("embedding_length", config.get("hidden_size"), 1)
    head_dim = config["head_dim"] = _size(keys, "attention.key_length", hidden // heads)
    if _size(keys, "attention.value_length", head_dim) != head_dim:
        raise InputError("attention's keys and values differ in width, which is not supported")
    if is_hybrid:
        value_heads = require_int("ssm.time_step_rank", config.get("linear_num_value_heads"), 1)
        config["linear_value_head_dim"] = _size(keys, "ssm.inner_size") // value_heads
        if isinstance(recurrent := keys.get("attention.recurrent_layers"), list):
            del keys["attention.recurrent_layers"]
            kinds = ["linear_attention" if one else "full_attention" for one in recurrent]
            config["layer_types"] = kinds[:layers]
    config["rope_parameters"] = _rope(keys, head_dim)
    if ROPE_FACTORS in model.tensors:
        config["rope_parameters"] |= _llama3_scaling(model, config)
    for key, value in keys.items():
        if key not in _UNUSED and value not in _HARMLESS.get(key, ()):
            raise InputError(f"{prefix}{key:.60}={value!r:.60} is not supported")
    return config


def _refuse_dialects(model: GgufModel, keys: Mapping[str, Any]) -> None:
    if any("hadamard" in key for key in model.metadata):
        raise InputError("its weights have a Hadamard rotation folded in, which is not supported")
    if isinstance(keys.get("attention.head_count_kv"), list) or any(
        name.startswith(("mtp.", "v.")) or name.endswith(".ssm_dt") for name in model.tensors
    ):
        raise InputError(
            "it is in Ollama's dialect of GGUF, which is not supported; use a file that "
            "llama.cpp's converter wrote"
        )


def _take(keys: dict[str, Any], renamed: Mapping[str, str], prefix: str = "") -> dict[str, Any]:
    return {ours: keys.pop(prefix + key) for key, ours in renamed.items() if prefix + key in keys}


def _size(keys: dict[str, Any], key: str, default: int | None = None) -> int:
    return require_int(key, keys.pop(key, default), 1)


def _rope(keys: dict[str, Any], head_dim: int) -> dict[str, Any]:
    rotated = _size(keys, "rope.dimension_count", head_dim)
    fraction = rotated / head_dim
    rope = {
        "rope_type": "default",
        "rope_theta": keys.pop("rope.freq_base", 10_000),
        "partial_rotary_factor": (
            fraction if int(head_dim * fraction) == rotated else math.nextafter(fraction, 1)
        ),
    }
    scaling = keys.pop("rope.scaling.type", "none")
    if scaling == "yarn":
        return rope | {"rope_type": "yarn"} | _take(keys, _YARN, "rope.scaling.")
    if scaling != "none":
        raise InputError(f"rope.scaling.type={scaling!r:.40} is not supported")
    return rope


def _llama3_scaling(model: GgufModel, config: Mapping[str, Any]) -> dict[str, Any]:
    """The file has only the result of the scaling, which is a divisor for each frequency."""
    stored = model.tensors[ROPE_FACTORS]
    divisors = stored.read().view(np.float32)[0] if stored.type == "F32" else np.ones(1)
    scaling = {
        "rope_type": "llama3",
        "factor": require_real(f"the largest of {ROPE_FACTORS}", float(divisors.max()), 1),
        "original_max_position_embeddings": 8192,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    }
    plain, scaled = (
        frequencies(parse_rope({**config, "rope_scaling": one}, config["head_dim"], 1))
        for one in ({}, scaling)
    )
    if divisors.shape != plain.shape or not np.allclose(divisors * scaled, plain, 1e-4, 0):
        raise InputError(f"tensor {ROPE_FACTORS} is not supported, as it is not Llama 3's scaling")
    return scaling
