"""Tensor parallelism: which part of each weight a device holds.

Mixers are sharded by head, mixtures by expert, dense MLPs by width, and the embedding and the LM
head by vocabulary. Every device runs the same model code on its shard. Norms, routers and the MTP
head's `fc` are replicated. So is a KV head, on all the devices whose query heads use it.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Int

from mtp_jax.config import Mixture, ModelConfig
from mtp_jax.errors import InputError

AXIS = "shard"
"""The mesh's one axis."""

_BY_OUTPUT = {
    "embed_tokens",
    "lm_head",
    "q_proj",
    "k_proj",
    "v_proj",
    "gate_proj",
    "up_proj",
    "conv1d",
    "in_proj_qkv",
    "in_proj_z",
    "in_proj_a",
    "in_proj_b",
    "A_log",
    "dt_bias",
}
_BY_INPUT = {"o_proj", "out_proj", "down_proj"}


def module_of(path: str) -> str:
    """The last name in a weight's path, such as `q_proj`."""
    return path.removesuffix(".weight").rpartition(".")[2]


def shard_config(config: ModelConfig, devices: int) -> ModelConfig:
    """The config of one device's shard, which has only that device's heads."""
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
    if config.has_head and config.head_experts:
        sizes["the MTP head's num_experts"] = config.head_experts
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
    """The axis along which a weight is sharded, or None if it is replicated."""
    if ".experts." in path or module_of(path) in _BY_OUTPUT:
        return 0
    return 1 if module_of(path) in _BY_INPUT else None


def shard_indices(
    path: str, shape: tuple[int, ...], config: ModelConfig, device: int, devices: int
) -> list[Int[np.ndarray, " _kept"]]:
    """For each axis of a weight, the indices that a device holds."""
    indices = list(map(np.arange, shape))
    axis = sharded_axis(path)
    if axis is None or devices == 1:
        return indices
    module = module_of(path)
    sections = [indices[axis]]
    if module in ("in_proj_qkv", "conv1d"):  # Queries, keys and values are each sharded by head.
        keys = config.key_heads * config.key_dim
        sections = np.split(indices[axis], [keys, 2 * keys])
    shards = min(devices, config.kv_heads) if module in ("k_proj", "v_proj") else devices
    shard = device * shards // devices
    indices[axis] = np.concatenate([np.split(section, shards)[shard] for section in sections])
    return indices
