"""Putting a weight on the devices. Each device receives only its own shard."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from mtp_jax.config import ModelConfig
from mtp_jax.model.sharding import AXIS, shard_indices, sharded_axis
from mtp_jax.model.stacks import Stack
from mtp_jax.quant.base import Matrix, RowArrays, Shape, WeightFormat


def weight_spec(path: str) -> jax.P:
    """How a weight is partitioned. Across a mesh, it is the concatenation of its shards."""
    axis = sharded_axis(path)
    return jax.P() if axis is None else jax.P(*[None] * axis, AXIS)


def weight_specs(weights: Mapping[str, Any]) -> dict[str, jax.P]:
    """The same for every weight. A stack's leading axis of layers is never sharded."""
    return {
        path: jax.P(None, *weight_spec(path)) if isinstance(weight, Stack) else weight_spec(path)
        for path, weight in weights.items()
    }


def mesh_devices(mesh: Mesh | None) -> list[Any]:
    """The devices in shard order. Without a mesh, None stands for JAX's default device."""
    return list(mesh.devices) if mesh else [None]


def place_weight(
    path: str,
    shape: Shape,
    weight_format: WeightFormat,
    arrays: RowArrays,
    like: Any,
    config: ModelConfig,
    mesh: Mesh | None,
) -> Matrix:
    """Cut a weight in host memory into shards that look `like` this, and transfer them."""
    devices = mesh_devices(mesh)
    shards = []
    for rank, device in enumerate(devices):
        indices = shard_indices(path, shape, config, rank, len(devices))
        shard = weight_format.shard(arrays, indices, like)
        shards.append(jax.device_put(shard, device, may_alias=True))
    return jax.block_until_ready(join_shards(path, mesh, shards))


def join_shards(path: str, mesh: Mesh | None, shards: Sequence[Matrix]) -> Matrix:
    """One weight across the mesh, from the shards that are already on its devices."""
    if mesh is None:
        return shards[0]
    spec = weight_spec(path)
    sharding = jax.NamedSharding(mesh, spec)

    def join(*arrays: jax.Array) -> jax.Array:
        shape = whole_shape(arrays[0].shape, spec, mesh.size)
        return jax.make_array_from_single_device_arrays(shape, sharding, list(arrays))

    return jax.tree.map(join, *shards)


def whole_shape(shard: Iterable[int], spec: jax.P, devices: int) -> Shape:
    """The shape of an array across the mesh, given the shape of one shard."""
    sharded = {axis for axis, name in enumerate(spec) if name}
    return tuple(size * devices if axis in sharded else size for axis, size in enumerate(shard))
