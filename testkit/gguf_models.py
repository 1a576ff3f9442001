"""The tiny models in tests/data/gguf, whose README says how llama.cpp wrote them."""

import gguf
import numpy as np

from testkit import DATA
from testkit.tiny import CONFIGS as TINY

FIXTURES = DATA / "gguf"
VOCAB = 512
FILES = {
    "qwen35": FIXTURES / "qwen35.gguf",
    "qwen35moe": FIXTURES / "qwen35moe-00001-of-00002.gguf",
    "qwen3next": FIXTURES / "qwen3next.gguf",
    "qwen3": FIXTURES / "qwen3.gguf",
    "llama": FIXTURES / "llama.gguf",
}

# K-quants need rows of 256. With 4 key heads and 8 value heads, reordering is not its own inverse.
_SIZES = {
    "vocab_size": VOCAB,
    "eos_token_id": 2,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "head_dim": 64,
    "num_key_value_heads": 2,
}
_HYBRID = _SIZES | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 32}
_NARROW = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048}


def _named(architecture, *parts):
    merged = {key: value for part in parts for key, value in part.items()}
    return merged | {"architectures": [architecture]}


CONFIGS = {
    "qwen35": _named(
        "Qwen3_5ForCausalLM",
        TINY["qwen3_5"]["text_config"],
        _HYBRID | _ROPE | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    ),
    "qwen35moe": _named(
        "Qwen3_5MoeForCausalLM", TINY["qwen3_5_moe"]["text_config"], _HYBRID, _ROPE, _MIXTURE
    ),
    "qwen3next": _named("Qwen3NextForCausalLM", TINY["qwen3_next"], _HYBRID, _MIXTURE, _NARROW),
    "qwen3": _named("Qwen3ForCausalLM", TINY["qwen3"], _SIZES, _NARROW, {"rope_scaling": _YARN}),
    "llama": _named(
        "LlamaForCausalLM",
        TINY["llama"] | _SIZES | _NARROW | {"num_attention_heads": 4, "rope_theta": 5e5},
        {
            "rope_scaling": TINY["llama"]["rope_scaling"]
            | {"original_max_position_embeddings": 8192}
        },
    ),
}

# The fixtures' vocabularies were trained on these without any splitting into words, so their tokens
# show every cut that a pre-tokenizer makes or fails to make.
TEXTS = [
    "Hello world! It's 2027, and WE'RE here: I'll pay $1234567.89 (or 3½).",
    "  two spaces,\ttab\n\n\nlines \r\n and trailing   ",
    "def f(x):\n    return x**2  # 100%\n",
    "नमस्ते दुनिया สวัสดีครับ 你好，世界 🦙🚀",  # noqa: RUF001
    "cafe\u0301 and caf\u00e9",
    "<|im_start|>user\nHi <think>there</think><|im_end|>\n",
    "",
]


def rewrite(source, target, metadata=None, tensors=None):
    """Copy a GGUF file with other values, or tensors as (data, type). None removes one."""
    reader = gguf.GGUFReader(source)
    metadata = dict(metadata or {})
    architecture = metadata.pop("general.architecture", None)
    writer = gguf.GGUFWriter(
        target, architecture or reader.fields["general.architecture"].contents()
    )
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in {*metadata, "general.architecture"}:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in metadata.items():
        if isinstance(value, np.uint32):
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {one.name: (one.data, one.tensor_type.name) for one in reader.tensors}
    for name, tensor in (stored | (tensors or {})).items():
        if tensor is not None:
            data = np.ascontiguousarray(tensor[0]).view(np.uint8)
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
