"""The scales that a checkpoint gives for an FP8 KV cache."""

import math
import re
from dataclasses import replace

from mtp_jax.config import ModelConfig
from mtp_jax.errors import CheckpointError
from mtp_jax.quant.base import FLOAT_TENSORS, Tensors

# compressed-tensors keeps them in the attention module, and ModelOpt in its projections.
_NAME = re.compile(r"(.*)layers\.(\d+)\.self_attn\.(?:[kv]_proj\.|attn\.)?([kv])_scale")


def with_fp8_kv_cache(config: ModelConfig, tensors: Tensors) -> ModelConfig:
    """The config with the `kv_scales` among these tensors. Any that is not there is 1."""
    scales = stored_kv_scales(config, tensors)
    layers = range(config.num_layers + 1)
    pairs = tuple((scales.get((at, 0), 1.0), scales.get((at, 1), 1.0)) for at in layers)
    return replace(config, kv_scales=pairs)


def stored_kv_scales(config: ModelConfig, tensors: Tensors) -> dict[tuple[int, int], float]:
    """Each scale under its layer, and under 0 for the keys or 1 for the values."""
    scales = {}
    for name, tensor in tensors.items():
        if found := _NAME.fullmatch(name):
            if math.prod(tensor.shape) != 1 or tensor.dtype not in FLOAT_TENSORS:
                raise CheckpointError(
                    f"tensor {name} is {tensor.dtype} {list(tensor.shape)}, but an FP8 KV cache "
                    "takes a single float for each layer"
                )
            scale = float(tensor.whole().ravel()[0])
            if not 0 < scale < math.inf:
                raise CheckpointError(f"tensor {name} is {scale}, which is not a positive scale")
            layer = config.num_layers if found[1] == "mtp." else int(found[2])
            scales[layer, "kv".index(found[3])] = scale
    return scales
