"""Turns tensors into unquantised weights and back without leaving the devices.

It gives the bits that `load.read_weight` and `place.place_weight` give on the host, and JAX can
trace and differentiate it.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax._src.array import ArrayImpl
from jax.sharding import Mesh
from jaxtyping import Float, Float32, Int, Shaped

from mtp_jax.checkpoint.layout import Piece
from mtp_jax.checkpoint.place import weight_spec
from mtp_jax.config import ModelConfig
from mtp_jax.model.sharding import shard_indices, sharded_axis
from mtp_jax.quant.base import Shape
from mtp_jax.quant.storage import bfloat16_values, float_dtype, pack


def assembled(
    pieces: Sequence[Piece], tensors: Mapping[str, Float[Array, "..."]], shape: Shape
) -> Float32[Array, "..."]:
    """A weight from its tensors. Separate experts are listed in the order of their rows."""
    parts = [tensors[piece.tensor].astype(jnp.float32) for piece in pieces]
    whole = jnp.concatenate(parts).reshape(shape) if len(parts) > 1 else parts[0]
    if pieces[0].rows is not None:
        whole = whole[pieces[0].rows]
    return (whole - 1 if pieces[0].is_gain else whole).reshape(shape)


def mesh_order(
    path: str, shape: Shape, config: ModelConfig, devices: int
) -> Int[np.ndarray, " _"] | None:
    """A weight's rows as the devices hold them, one after another. None if that is their order."""
    if devices == 1 or sharded_axis(path) != 0:
        return None
    shards = (shard_indices(path, shape, config, rank, devices)[0] for rank in range(devices))
    rows = np.concatenate(list(shards))
    return None if np.array_equal(rows, np.arange(shape[0])) else rows


def rounded(x: Float32[Array, "*shape"], stored: Any) -> Shaped[Array, "*shape"]:
    """`x` as an array of the dtype `stored`."""
    is_narrow = float_dtype(stored) == jnp.bfloat16
    return pack(bfloat16_values(x) if is_narrow else x, np.dtype(stored))


def place_from_devices(
    path: str,
    shape: Shape,
    pieces: Sequence[Piece],
    tensors: Mapping[str, Array],
    stored: Any,
    config: ModelConfig,
    mesh: Mesh | None,
) -> Array:
    """A copy of the weight as the engine holds it."""
    if len(pieces) == 1 and pieces[0].rows is None and not pieces[0].is_gain:
        whole = tensors[pieces[0].tensor].reshape(shape)
    else:
        whole = assembled(pieces, tensors, shape)
    held = _held(whole, mesh_order(path, shape, config, mesh.size if mesh else 1), np.dtype(stored))
    if mesh:
        held = jax.device_put(held, jax.NamedSharding(mesh, weight_spec(path)))
    elif held.devices() != {jax.devices()[0]} or held.committed:
        held = _uncommitted(jax.device_put(held, jax.devices()[0]))
    return jax.block_until_ready(held)


@partial(jax.jit, static_argnums=2)
def _held(whole: Array, rows: Any, stored: np.dtype) -> Array:
    ordered = whole if rows is None else whole[rows]
    return jnp.copy(rounded(ordered.astype(jnp.float32), stored))


def _uncommitted(array: Any) -> Array:
    """The same buffer, not tied to its device. Programs would compile again for one that is."""
    return ArrayImpl(array.aval, array.sharding, array._arrays, committed=False)  # noqa: SLF001
