"""Tiny random checkpoints in the published layouts."""

import json
import re
from itertools import count

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from mtp_jax.checkpoint.layout import layout
from mtp_jax.config import parse_config
from testkit import PUBLISHED

VOCAB = 272
END_OF_TEXT = 260
TURN_START = 261
TURN_END = 262  # The ids after these are padding.
WORDS = ["ab", "cd", "abcd", "xy"]  # Ids 256 to 259; the ids before them are the bytes.

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "eos_token_id": END_OF_TEXT,
}
_MIXTURE = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_NESTED = _COMMON | {
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": _ROPE | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]},
    "mtp_num_hidden_layers": 1,
}
CONFIGS = {
    "qwen3_next": {
        "model_type": "qwen3_next",
        "full_attention_interval": 2,
        "intermediate_size": 80,
        "norm_topk_prob": True,
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e4,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        **_COMMON,
        **_MIXTURE,
    },
    "qwen3_5": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": _NESTED
        | {"model_type": "qwen3_5_text", "intermediate_size": 160, "tie_word_embeddings": True},
    },
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe",
        "tie_word_embeddings": False,
        "text_config": _NESTED
        | _MIXTURE
        | {
            "model_type": "qwen3_5_moe_text",
            "num_hidden_layers": 4,
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "linear_num_value_heads": 6,
        },
    },
}

_ATTENTION_ONLY = {key: value for key, value in _COMMON.items() if "linear" not in key} | {
    "intermediate_size": 160,
    "mtp_num_hidden_layers": 1,
}
CONFIGS["qwen3"] = _ATTENTION_ONLY | {"model_type": "qwen3", "rope_theta": 1e6}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# It leaves head_dim and rope_theta to their defaults.
CONFIGS["llama"] = {key: value for key, value in _ATTENTION_ONLY.items() if key != "head_dim"} | {
    "model_type": "llama",
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 64},
    "tie_word_embeddings": True,
}

FP8_CONFIG = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
# Eight devices divide it, and its matrices end in partial FP8 blocks.
CONFIGS["broad"] = CONFIGS["qwen3_next"] | {
    "hidden_size": 192,
    "shared_expert_intermediate_size": 320,
    "moe_intermediate_size": 160,
    "num_attention_heads": 8,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
# The smallest sizes that the kernels take.
# Its layers run in a loop within a loop.
CONFIGS["deep"] = CONFIGS["qwen3_next"] | {"num_hidden_layers": 6, "full_attention_interval": 3}
CONFIGS["for_kernels"] = CONFIGS["qwen3_next"] | {
    "hidden_size": 128,
    "mlp_only_layers": [0],
    "intermediate_size": 64,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# As in SmolLM2, the heads and the residual stream are no multiples of 128.
CONFIGS["llama_for_kernels"] = CONFIGS["llama"] | {"hidden_size": 192, "intermediate_size": 64}


def quantised(tensors):
    """Return the tensors in FP8, as published, and the float32 values that they stand for.

    Every block has a scale of its own. Like real checkpoints, it leaves some matrices in BF16.
    """
    rng = np.random.default_rng(0)
    stored = dict(tensors)
    meant = dict(tensors)
    for name, tensor in tensors.items():
        if re.search(r"(?<![.]k)_proj(_qkvz?|_z)?([.]weight)?$", name):
            *stack, rows, columns = tensor.shape
            grid = (*stack, -(-rows // 128), -(-columns // 128))
            scales = (2 ** rng.uniform(-9, -6, grid)).astype(
                jnp.bfloat16 if "mtp" in name else "f4"
            )
            each = scales.astype("f4").repeat(128, -2).repeat(128, -1)[..., :rows, :columns]
            values = (tensor.astype("f4") / each).clip(-448, 448).astype(jnp.float8_e4m3fn)
            stored |= {name: values, f"{name}_scale_inv": scales}
            meant[name] = values.astype("f4") * each
    return stored, meant


def random_tensors(published):
    """As in Qwen3.5-35B, a nested config has fused experts everywhere but in the MTP head."""
    config = parse_config(published)
    hints = []
    if "text_config" in published:
        prefix = "model.language_model.layers"
        hints = [f"{prefix}.{layer}.mlp.experts.down_proj" for layer in range(config.num_layers)]
    pieces = [piece for parts in layout(config, hints).values() for piece in parts]
    rng = np.random.default_rng(0)
    return {piece.tensor: _random(rng, piece) for piece in pieces}


def _random(rng, piece):
    name, shape = piece.tensor, piece.tensor_shape
    if name.endswith("A_log"):  # States last 10 to 1,000 tokens, so old faults stay visible.
        return np.linspace(np.log(1e-3), np.log(0.1), shape[0], dtype=np.float32)
    if piece.is_gain or name.endswith("linear_attn.norm.weight"):
        return rng.normal(1, 0.3, shape).astype(np.float32)
    spread = 0.3 if len(shape) == 1 else shape[-1] ** -0.5
    output = "embed_tokens" in name or "lm_head" in name
    return rng.normal(0, spread * (2 if output else 1), shape).astype(jnp.bfloat16)


def write_checkpoint(folder, published, tensors=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(published))
    tensors = random_tensors(published) if tensors is None else tensors
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer()))
    (folder / "chat_template.jinja").write_bytes(
        (PUBLISHED / "Qwen3.5-0.8B" / "chat_template.jinja").read_bytes()
    )
    return folder


def _tokenizer():
    """Byte-level BPE in which byte b has the id b."""
    stand_ins = map(chr, count(256))  # For the bytes that would not show.
    spelled = [c if c.isprintable() and c != " " else next(stand_ins) for c in map(chr, range(256))]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": content, "special": True, **flags}
            for token, content in enumerate(special, END_OF_TEXT)
        ],
        "pre_tokenizer": level | {"use_regex": False},
        "decoder": level | {"use_regex": False},
        "model": {
            "type": "BPE",
            "vocab": {text: token for token, text in enumerate(spelled + WORDS)},
            "merges": [["a", "b"], ["c", "d"], ["ab", "cd"], ["x", "y"]],
        },
    }
