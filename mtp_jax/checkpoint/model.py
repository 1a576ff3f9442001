"""Loading a checkpoint into the Flax model, with no engine. See docs/rl.md."""

import os

import jax.numpy as jnp

from mtp_jax.checkpoint.folder import find_folder, read_config
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.errors import require_choice
from mtp_jax.model.network import Model, assemble
from mtp_jax.quant import dequantize


def load_model(model: str | os.PathLike[str] | None = None, *, dtype: str = "float32") -> Model:
    """`model` is a folder, a GGUF file or a hub id, and defaults to the demo.

    The matrices are held in `dtype`, even quantised ones, and the vectors in float32.
    """
    require_choice("dtype", dtype, ("float32", "bfloat16"))
    folder = find_folder(model)
    checkpoint = Checkpoint.check(folder, read_config(folder), dtype)
    weights = {
        path: dequantize(weight).astype(dtype if len(weight.shape) > 1 else jnp.float32)
        for path, weight in checkpoint.weights(mesh=None)
    }
    return assemble(checkpoint.config, weights)
