"""Reads the experts to which an engine says that it routed each token."""

import base64
import io

import numpy as np
from jaxtyping import Int32

from mtp_jax.config import Mixture, ModelConfig
from mtp_jax.errors import InputError
from mtp_jax.utils.json_fields import JsonObject, optional_count

UNKNOWN_EXPERT = -1
Routes = Int32[np.ndarray, "positions layers R"]
"""For every token that the model ran, which is all but the output's last."""


def experts_per_token(config: ModelConfig) -> int:
    return next((mlp.experts_per_token for mlp in config.mlps if isinstance(mlp, Mixture)), 0)


def read_routes(row: JsonObject, config: ModelConfig, prompt: int, output: int) -> Routes | None:
    """Return None if the row has none, or if it is not clear which tokens they belong to."""
    shape = config.num_layers, experts_per_token(config)
    if not row.get("routed_experts") or not all(shape):
        return None
    given = _decoded(row["routed_experts"], shape)
    start = optional_count(row, "routed_experts_prompt_start")
    start = start or optional_count(row, "routed_experts_start_len") or 0
    # A server that only decodes has none for the prompt.
    if not given.size or len(given) not in (prompt + output - 1 - start, output - 1):
        return None
    routes = np.full((prompt + output - 1, *shape), UNKNOWN_EXPERT, np.int32)
    for layer, mlp in enumerate(config.mlps):
        if isinstance(mlp, Mixture):
            own = np.sort(given[:, layer])
            if own.max() >= mlp.experts:
                raise InputError(f"routed_experts names expert {own.max()} of {mlp.experts}")
            # Engines leave zeros or -1 where they have recorded nothing.
            is_recorded = (own[:, :1] >= 0) & np.diff(own).all(1, keepdims=True) & own.any()
            routes[-len(given) :, layer] = np.where(is_recorded, own, UNKNOWN_EXPERT)
    return routes


def _decoded(given: object, shape: tuple[int, int]) -> np.ndarray:
    """vLLM sends a NumPy file in base64, and SGLang bare 32-bit integers. A row may have lists."""
    try:
        if not isinstance(given, str):
            array = np.array(given)
        elif (data := base64.b64decode(given, validate=True)).startswith(b"\x93NUMPY"):
            array = np.load(io.BytesIO(data))
        else:
            array = np.frombuffer(data, "<i4").reshape(-1, *shape)
    except Exception as error:  # NumPy parses a file's header as Python, with all of its errors.
        raise InputError(f"routed_experts cannot be read: {error!s:.100}") from None
    if array.shape[1:] != shape or array.dtype.kind not in "iu":
        raise InputError(
            f"routed_experts must hold integers for {shape[0]} layers and {shape[1]} experts, "
            f"but has {array.dtype!s:.40} in the shape {array.shape}"
        )
    return array.astype(np.int64)
