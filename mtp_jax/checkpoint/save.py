"""Turning weights back into tensors in the published layout."""

from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float32

from mtp_jax.checkpoint.convert import write_safetensors
from mtp_jax.checkpoint.layout import Piece, layout
from mtp_jax.config import ModelConfig
from mtp_jax.model.network import Weights
from mtp_jax.quant import dequantize


def as_tensors(
    pieces: Mapping[str, list[Piece]], weights: Weights
) -> dict[str, Float32[np.ndarray, "..."]]:
    """The dequantised weights under their published names. This is the inverse of loading."""
    tensors: dict[str, np.ndarray] = {}
    for path, weight in weights.items():
        values = weight if isinstance(weight, np.ndarray) else np.asarray(dequantize(weight))
        for piece in pieces[path]:
            tensor = tensors.setdefault(piece.tensor, np.empty(piece.tensor_shape, np.float32))
            part = values[piece.index]
            tensor[... if piece.rows is None else piece.rows] = part + 1 if piece.is_gain else part
    return tensors


def save_weights(folder: Path, config: ModelConfig, weights: Weights) -> None:
    """Write `model.safetensors` in bfloat16, with separate tensors for each expert."""
    tensors = as_tensors(layout(config), weights)
    tensors = {name: tensor.astype(jnp.bfloat16) for name, tensor in tensors.items()}
    write_safetensors(tensors, folder / "model.safetensors", {"format": "pt"})
