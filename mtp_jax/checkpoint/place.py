"""Putting weights on the devices, one weight at a time, and on each device only its share."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from mtp_jax.checkpoint.formats import Formats, shard_shapes
from mtp_jax.config import FP8_BLOCK, ModelConfig
from mtp_jax.model.network import weight_shapes
from mtp_jax.model.sharding import AXIS, shard_indices, sharded_axis
from mtp_jax.ops.storage import Fp8Weight
from mtp_jax.utils.progress import progress_bar

Filler = Callable[[str, np.ndarray, np.ndarray | None], None]
"""Fills in a weight's values and, for FP8, its scales: those of each row's blocks."""


def weight_spec(path: str) -> jax.P:
    """Across a mesh, a weight is its shares laid end to end."""
    axis = sharded_axis(path)
    return jax.P() if axis is None else jax.P(*[None] * axis, AXIS)


def place_weights(
    config: ModelConfig, formats: Formats, mesh: Mesh | None, fill: Filler, paths: Collection[str]
) -> Iterator[tuple[str, Any]]:
    shapes = weight_shapes(config)
    held = shard_shapes(config, formats, mesh.size if mesh else 1)
    shapes = {path: shapes[path] for path in paths}
    with progress_bar("Loading weights", sum(map(math.prod, shapes.values()))) as advance:
        for path, shape in shapes.items():
            values = _aligned(shape, jax.numpy.dtype(formats[path]))
            scales = None
            if isinstance(held[path], Fp8Weight):
                scales = np.empty((*shape[:-1], -(-shape[-1] // FP8_BLOCK)), np.float32)
            fill(path, values, scales)
            yield path, _placed(path, values, scales, held[path], config, mesh)
            advance(math.prod(shape))


def _placed(
    path: str,
    values: np.ndarray,
    scales: np.ndarray | None,
    held: Any,
    config: ModelConfig,
    mesh: Mesh | None,
) -> Any:
    devices = list(mesh.devices) if mesh else [None]
    axis = sharded_axis(path)

    def share(device: int) -> Any:
        indices = shard_indices(path, values.shape, config, device, len(devices))
        mine = values if mesh is None or axis is None else values.take(indices[axis], axis)
        if scales is None:
            return mine.view(held.dtype)
        *stack, rows, columns = indices
        height, width = held.block
        grid = scales[np.ix_(*stack, rows[::height], columns[::width] // FP8_BLOCK)]
        return held.replace(values=mine.view(held.values.dtype), scales=grid)

    shares = [jax.device_put(share(at), one, may_alias=True) for at, one in enumerate(devices)]
    return jax.block_until_ready(jax.tree.map(partial(joined, path, mesh), *shares))


def joined(path: str, mesh: Mesh | None, *shares: jax.Array) -> jax.Array:
    """One array of a weight, from each device's share of it."""
    if mesh is None:
        return shares[0]
    return jax.make_array_from_single_device_arrays(
        whole_shape(shares[0].shape, weight_spec(path), mesh.size),
        jax.NamedSharding(mesh, weight_spec(path)),
        list(shares),
    )


def whole_shape(share: Iterable[int], spec: jax.P, devices: int) -> tuple[int, ...]:
    divided = {axis for axis, name in enumerate(spec) if name}
    return tuple(size * devices if axis in divided else size for axis, size in enumerate(share))


def _aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An empty array on a 64-byte boundary, which the CPU backend adopts without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
