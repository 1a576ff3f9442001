"""Writing weights in the published layout."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from mtp_jax.checkpoint.layout import layout
from mtp_jax.config import ModelConfig
from mtp_jax.model.network import Weights
from mtp_jax.ops.storage import widen


def save_weights(folder: Path, config: ModelConfig, weights: Weights) -> None:
    """Write `model.safetensors` in bfloat16, with a tensor per expert."""
    tensors: dict[str, np.ndarray] = {}
    for path, pieces in layout(config).items():
        weight = np.asarray(widen(weights[path]))
        for piece in pieces:
            tensor = tensors.setdefault(piece.tensor, np.empty(piece.tensor_shape, jnp.bfloat16))
            tensor[... if piece.rows is None else piece.rows] = weight[piece.index]
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
