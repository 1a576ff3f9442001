"""Random weights for `load_format="dummy"`, which times a model without its checkpoint.

They are made on the devices. Drawing billions of numbers would be slow, so every weight repeats
one run of `PERIOD` draws, starting at a place that depends on its path.
"""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float32, Int32, Shaped

from mtp_jax.checkpoint.formats import Formats, expected_formats, shard_shapes
from mtp_jax.checkpoint.place import join_shards, mesh_devices
from mtp_jax.config import ModelConfig
from mtp_jax.model.network import weight_shapes
from mtp_jax.model.sharding import shard_indices
from mtp_jax.quant.base import Matrix, Shape, ShardIndices
from mtp_jax.quant.matrix import randomized
from mtp_jax.utils.progress import progress_bar

PERIOD = 1_000_003
"""A prime, so that the repetition does not line up with a matrix's rows."""


@dataclass(frozen=True)
class RandomCheckpoint:
    """Weights in the config's formats with a variance of 1 / inputs, the same on any mesh."""

    config: ModelConfig
    dtype: str

    @property
    def formats(self) -> Formats:
        return expected_formats(self.config, self.dtype)

    def weights(self, mesh: Mesh | None, native: bool = False) -> Iterator[tuple[str, Any]]:
        devices = mesh_devices(mesh)
        abstract = shard_shapes(self.config, self.formats, len(devices), native)
        runs = [jax.device_put(normal_run(), device) for device in devices]
        with progress_bar("Making weights", len(abstract)) as advance:
            for path, shape in weight_shapes(self.config).items():
                spread = np.float32(shape[-1] ** -0.5)
                shards = []
                for rank, run in enumerate(runs):
                    indices = shard_indices(path, shape, self.config, rank, len(devices))
                    offsets = run_offsets(path, shape, indices)
                    shards.append(random_shard(run, offsets, spread, abstract[path]))
                yield path, join_shards(path, mesh, shards)
                advance(1)


def run_offsets(path: str, shape: Shape, indices: ShardIndices) -> list[Int32[np.ndarray, " _n"]]:
    """An offset for each index on each axis. Their sum is an element's place in the run."""
    offsets = [index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(indices)]
    offsets[0] += zlib.crc32(path.encode())
    return [(along_axis % PERIOD).astype(np.int32) for along_axis in offsets]


@jax.jit
def normal_run() -> Float32[Array, " period"]:
    return jax.random.normal(jax.random.key(0), (PERIOD,))


@partial(jax.jit, static_argnames="like")
def random_shard(
    run: Float32[Array, " period"],
    offsets: list[Int32[Array, " _n"]],
    spread: Float32[Array, ""],
    like: Any,
) -> Matrix:
    """One device's shard of a random weight, with the shapes and dtypes of `like`."""

    def tile(values: Shaped[Array, " period"]) -> Shaped[Array, "..."]:
        # Behind the barrier the run is rounded once, and not again for every element.
        values = jax.lax.optimization_barrier(values)
        return values[reduce(jnp.add, jnp.ix_(*offsets)) % PERIOD]

    return randomized(like, run, spread, tile)
