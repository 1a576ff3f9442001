"""Random weights, made on the devices, for timing a model that is not at hand."""

import math
import zlib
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
from mtp_jax.checkpoint.place import joined
from mtp_jax.config import ModelConfig
from mtp_jax.model.network import Weights, weight_shapes
from mtp_jax.model.sharding import shard_indices
from mtp_jax.ops.storage import Fp8Weight, pack
from mtp_jax.utils.progress import progress_bar

PERIOD = 1_000_003
"""A prime. Every weight repeats one run of this many draws, from a place of its own."""


@dataclass(frozen=True)
class RandomCheckpoint:
    """Weights of the right shapes and a sane scale. They are the same on any mesh."""

    config: ModelConfig
    dtype: str

    @property
    def formats(self) -> Formats:
        return expected_formats(self.config, self.dtype)

    def load(self, mesh: Mesh | None = None) -> Weights:
        devices = list(mesh.devices) if mesh else [None]
        held = shard_shapes(self.config, self.formats, len(devices))
        runs = [jax.device_put(normal_run(), device) for device in devices]
        weights = {}
        with progress_bar("Making weights", len(held)) as advance:
            for path, shape in weight_shapes(self.config).items():
                shares = []
                for device, run in enumerate(runs):
                    indices = shard_indices(path, shape, self.config, device, len(devices))
                    shares.append(random_share(run, *recipe(path, shape, indices, held[path])))
                weights[path] = jax.tree.map(partial(joined, path, mesh), *shares)
                advance(1)
        return jax.block_until_ready(weights)


def recipe(path: str, shape: tuple[int, ...], indices: list[np.ndarray], held: Any) -> tuple:
    """The arguments of `random_share` after the run, for a share with those indices of a weight."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    offsets = [axis * stride for axis, stride in zip(indices, strides, strict=True)]
    offsets[0] += zlib.crc32(path.encode())
    offsets = [(axis % PERIOD).astype(np.int32) for axis in offsets]
    return offsets, np.float32(shape[-1] ** -0.5), held


@jax.jit
def normal_run() -> Float32[Array, " period"]:
    return jax.random.normal(jax.random.key(0), (PERIOD,))


@partial(jax.jit, static_argnames="held")
def random_share(
    run: Float32[Array, " period"],
    offsets: list[Int32[Array, " size"]],
    spread: Float32[Array, ""],
    held: Any,
) -> Any:
    """A weight like `held`. An element's place in the run is the sum of its axes' offsets."""

    def repeated(values: Float32[Array, " period"], dtype: np.dtype) -> Shaped[Array, "*shape"]:
        # Behind the barrier the run is rounded once, and not again for every element.
        stored = jax.lax.optimization_barrier(pack(values, dtype))
        return stored[reduce(jnp.add, jnp.ix_(*offsets)) % PERIOD]

    if isinstance(held, Fp8Weight):
        return Fp8Weight(repeated(run, held.values.dtype), jnp.full(held.scales.shape, spread))
    return repeated(run * spread, held.dtype)
