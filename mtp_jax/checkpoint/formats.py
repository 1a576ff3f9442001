"""The type and the shape in which a device holds each weight."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from mtp_jax.config import FP8_BLOCK, ModelConfig
from mtp_jax.model.network import weight_shapes
from mtp_jax.model.sharding import module_of, shard_indices
from mtp_jax.ops.storage import Fp8Weight, stored_dtype

FP8 = "float8_e4m3fn"
Formats = Mapping[str, str]
"""By weight: float32, bfloat16 or `FP8`."""

_QUANTISED = {
    *("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj"),
    *("gate_proj", "up_proj", "gate_up_proj", "down_proj"),
}


def plain_format(shape: tuple[int, ...], dtype: str) -> str:
    """Vectors are few and stay exact in float32."""
    return dtype if len(shape) > 1 else "float32"


def expected_formats(config: ModelConfig, dtype: str) -> Formats:
    """Going by the config alone. A loader goes by the tensors, since configs list them loosely."""

    def quantised(path: str) -> bool:
        if config.unquantised is None or module_of(path) not in _QUANTISED:
            return False
        names = path.split(".")
        if config.model_type == "qwen3_next" and module_of(path).startswith("in_proj_"):
            names[-2] = "in_proj_qkvz"
        return config.unquantised.isdisjoint(".".join(names[:n]) for n in range(len(names) + 1))

    return {
        path: FP8 if quantised(path) else plain_format(shape, dtype)
        for path, shape in weight_shapes(config).items()
    }


def shard_shapes(config: ModelConfig, formats: Formats, devices: int) -> dict[str, Any]:
    """Stand-ins for the weights that each of `devices` holds."""
    return {
        path: _held(
            path, tuple(map(len, shard_indices(path, shape, config, 0, devices))), formats, config
        )
        for path, shape in weight_shapes(config).items()
    }


def _held(path: str, shape: tuple[int, ...], formats: Formats, config: ModelConfig) -> Any:
    kind = jnp.dtype(formats[path])
    if formats[path] != FP8:
        return jax.ShapeDtypeStruct(shape, stored_dtype(kind) if ".experts." in path else kind)
    # A published block is cut finer wherever an edge, a share or a regrouping falls inside it.
    *stack, rows, columns = shape
    cuts = [rows // 2 if module_of(path) == "gate_up_proj" else rows]
    if module_of(path).startswith("in_proj_"):
        cuts += [config.key_dim, config.value_dim]
    grid = rows // math.gcd(FP8_BLOCK, *cuts), columns // math.gcd(FP8_BLOCK, columns)
    arrays: Any = (
        jax.ShapeDtypeStruct(shape, stored_dtype(kind)),
        jax.ShapeDtypeStruct((*stack, *grid), jnp.float32),
    )
    return Fp8Weight(*arrays)
