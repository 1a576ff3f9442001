"""Which format each of a model's weights has, and the shapes in which a device holds it."""

import math
from collections.abc import Mapping
from typing import Any

from mtp_jax.config import ModelConfig
from mtp_jax.model.network import weight_shapes
from mtp_jax.model.sharding import module_of, shard_indices
from mtp_jax.quant.base import QuantizedFormat, Shape, WeightFormat
from mtp_jax.quant.declarations import Declared, declared_formats, listed_formats
from mtp_jax.quant.dense import FLOAT32, DenseFormat

Formats = Mapping[str, WeightFormat]
"""The format of each weight, by its path."""

# The projections that published checkpoints quantise.
_USUALLY_QUANTIZED = {
    "q_proj",
    "k_proj",
    "v_proj",
    "o_proj",
    "in_proj_qkv",
    "in_proj_z",
    "out_proj",
    "gate_proj",
    "up_proj",
    "gate_up_proj",
    "down_proj",
    "lm_head",
}


def dense_format(shape: Shape, dtype: str) -> DenseFormat:
    """The format of an unquantised weight. Vectors are small, so they stay exact in float32."""
    return DenseFormat(dtype) if len(shape) > 1 else FLOAT32


def expected_formats(config: ModelConfig, dtype: str) -> Formats:
    """The formats that the config predicts, with `dtype` for unquantised matrices.

    The loader goes by the tensors instead, because configs list their exceptions loosely.
    """
    listed = listed_formats(config.quantization) or {}
    declared = _assign(config, dtype, declared_formats(config.quantization))
    return {path: listed.get(path) or usual for path, usual in declared.items()}


def formats_if_quantized(config: ModelConfig, quantized: QuantizedFormat) -> Formats:
    """The formats that a typical checkpoint of this model in `quantized` would have."""
    return _assign(config, "bfloat16", lambda module: None if module == "lm_head" else quantized)


def _assign(config: ModelConfig, dtype: str, declared: Declared) -> Formats:
    def format_of(path: str, shape: Shape) -> WeightFormat:
        if module_of(path) in _USUALLY_QUANTIZED and (
            found := declared(_published_module(path, config))
        ):
            return found
        return dense_format(shape, dtype)

    return {path: format_of(path, shape) for path, shape in weight_shapes(config).items()}


def _published_module(path: str, config: ModelConfig) -> str:
    """The name under which a config lists the module of a weight, without the model's prefix."""
    parent, _, module = path.removesuffix(".weight").rpartition(".")
    if config.model_type == "qwen3_next" and module.startswith("in_proj_"):
        module = "in_proj_qkvz"
    if parent.endswith(".experts"):  # Quantised experts are stored one by one.
        module = f"0.{module.replace('gate_up_proj', 'gate_proj')}"
    return f"{parent}.{module}".removeprefix(".")


def shard_shapes(
    config: ModelConfig, formats: Formats, devices: int, native: bool = False
) -> dict[str, Any]:
    """The weights that each of `devices` holds, with shapes and dtypes in place of arrays.

    `native` says that they are laid out for the C++ kernels.
    """
    weights = {}
    for path, whole_shape in weight_shapes(config).items():
        indices = shard_indices(path, whole_shape, config, 0, devices)
        shape = tuple(len(along_axis) for along_axis in indices)
        held = formats[path].for_native() if native else formats[path]
        weights[path] = held.abstract(
            shape, row_run=_row_run(path, shape, config), experts=".experts." in path
        )
    return weights


def _row_run(path: str, shape: Shape, config: ModelConfig) -> int | None:
    """For a weight whose rows the loader rearranges, how many of them always stay together."""
    module = module_of(path)
    if module == "gate_up_proj":
        return shape[-2] // 2
    if module.startswith("in_proj_"):
        return math.gcd(config.key_dim, config.value_dim)
    return None
