"""How a model is divided among devices: by head, by expert, by an MLP's width and by vocabulary.

Each device runs the same model code on its share. Norms, routers and the head's `fc` are whole on
every device, and so is a KV head on all the devices whose query heads use it.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Int

from mtp_jax.config import Mixture, ModelConfig
from mtp_jax.errors import InputError

AXIS = "share"
"""The mesh's one axis."""

_BY_OUTPUT = {
    *("embed_tokens", "lm_head", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "conv1d"),
    *("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "A_log", "dt_bias"),
}
_BY_INPUT = {"o_proj", "out_proj", "down_proj"}


def module_of(path: str) -> str:
    """The last name in a weight's path, such as `q_proj`."""
    return path.removesuffix(".weight").rpartition(".")[2]


def shard_config(config: ModelConfig, devices: int) -> ModelConfig:
    """The config with one device's heads."""
    sizes = {
        "num_attention_heads": config.query_heads,
        "linear_num_key_heads": config.key_heads,
        "vocab_size": config.vocab_size,
    }
    if devices % config.kv_heads:
        sizes["num_key_value_heads"] = config.kv_heads
    for mlp in config.mlps:
        if isinstance(mlp, Mixture):
            sizes |= {
                "num_experts": mlp.experts,
                "shared_expert_intermediate_size": mlp.shared_width,
            }
        else:
            sizes["intermediate_size"] = mlp
    for name, size in sizes.items():
        if size % devices:
            raise InputError(f"tensor_parallel_size={devices} does not divide {name}={size}")
    return replace(
        config,
        query_heads=config.query_heads // devices,
        kv_heads=max(config.kv_heads // devices, 1),
        key_heads=config.key_heads // devices,
        value_heads=config.value_heads // devices,
    )


def sharded_axis(path: str) -> int | None:
    if ".experts." in path or module_of(path) in _BY_OUTPUT:
        return 0
    return 1 if module_of(path) in _BY_INPUT else None


def shard_indices(
    path: str, shape: tuple[int, ...], config: ModelConfig, device: int, devices: int
) -> list[Int[np.ndarray, " kept"]]:
    """For each axis of a weight, the indices that a device holds."""
    indices = list(map(np.arange, shape))
    axis = sharded_axis(path)
    if axis is None:
        return indices
    keys = config.key_heads * config.key_dim
    module = module_of(path)
    runs = np.split(indices[axis], [keys, 2 * keys] if module in ("in_proj_qkv", "conv1d") else 1)
    ways = min(devices, config.kv_heads) if module in ("k_proj", "v_proj") else devices
    indices[axis] = np.concatenate([np.split(run, ways)[device * ways // devices] for run in runs])
    return indices
