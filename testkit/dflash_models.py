"""Random DFlash drafters for the tiny models."""

import numpy as np

from mtp_jax.drafters.dflash.config import ARCHITECTURES, parse_dflash_config
from mtp_jax.drafters.dflash.files import save_dflash
from testkit.tiny import VOCAB

SLIDING = {"use_sliding_window": True, "sliding_window": 70}
MIXED = SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}
SECOND = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 16}


def settings(method, target_layers=2, target_layer_ids=(0, 1), block_size=8, **more):
    own = {
        "block_size": block_size,
        "mask_token_id": 270,
        "target_layer_ids": list(target_layer_ids),
    }
    return {
        "architectures": [ARCHITECTURES[method]],
        "model_type": "qwen3",
        "vocab_size": VOCAB,
        "hidden_size": 96,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 4096,
        "rope_theta": 1000.0,
        "num_target_layers": target_layers,
        "dflash_config": own | (SECOND if method == "dflash2" else {}),
        **more,
    }


_FOR_THE_27B = {
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "use_sliding_window": True,
    "sliding_window": 2048,
}
DFLASH_27B = settings("dflash", 64, (1, 16, 31, 46, 61), 16, **_FOR_THE_27B)
DFLASH_27B["layer_types"] = ["sliding_attention"] * 4 + ["full_attention"]
DFLASH2_27B = settings("dflash2", 64, (5, 19, 33, 47, 61), 8, is_causal=False, **_FOR_THE_27B)
DFLASH2_27B["layer_types"] = ["sliding_attention"] * 5
DFLASH2_27B["dflash_config"]["selector_rank"] = 256


def random_values(name, shape, rng):
    if len(shape) == 1:
        return rng.normal(1, 0.3, shape)
    return rng.normal(
        0, 0.6 if "base_kernel" in name or "codebook" in name else shape[-1] ** -0.5, shape
    )


def write_drafter(folder, published):
    """Return the `speculative_config` that names it."""
    rng = np.random.default_rng(0)
    shapes = parse_dflash_config(published).tensor_shapes
    save_dflash(
        folder, published, {name: random_values(name, x, rng) for name, x in shapes.items()}
    )
    return {"method": "dflash", "model": str(folder)}
