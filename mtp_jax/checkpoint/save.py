"""From weights to tensors in the published layout."""

from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float32
from safetensors.numpy import save_file

from mtp_jax.checkpoint.layout import Piece, layout
from mtp_jax.config import ModelConfig
from mtp_jax.model.network import Weights
from mtp_jax.ops.storage import dequantize


def as_tensors(
    pieces: Mapping[str, list[Piece]], weights: Weights
) -> dict[str, Float32[np.ndarray, "*shape"]]:
    tensors: dict[str, np.ndarray] = {}
    for path, array in weights.items():
        weight = np.asarray(dequantize(array))
        for piece in pieces[path]:
            tensor = tensors.setdefault(piece.tensor, np.empty(piece.tensor_shape, np.float32))
            tensor[... if piece.rows is None else piece.rows] = weight[piece.index]
    return tensors


def save_weights(folder: Path, config: ModelConfig, weights: Weights) -> None:
    """Write `model.safetensors` in bfloat16, with a tensor per expert."""
    tensors = {x: y.astype(jnp.bfloat16) for x, y in as_tensors(layout(config), weights).items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
