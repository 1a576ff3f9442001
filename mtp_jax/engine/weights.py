"""The engine's weights on the devices. They arrive one at a time, and are written into stacks."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Int32

from mtp_jax.checkpoint.place import weight_specs
from mtp_jax.drafters.drafting import ROUGH_OUTPUT
from mtp_jax.model.network import Weights
from mtp_jax.model.stacks import Stack, places, stacked_shapes
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.native.rough_logits import rough_copy
from mtp_jax.quant.storage import indexable


class WeightStore:
    """Holds the weights in the form that programs take, and knows whether they are complete."""

    def __init__(
        self,
        shards: Mapping[str, Any],
        kernels: Kernels,
        mesh: Mesh | None,
        rough_path: str | None = None,
    ) -> None:
        """`shards` gives the shape and dtype of one device's shard of each weight, by its path.

        The weight at `rough_path` also has a rough copy, for drafting.
        """
        self._rough_path = rough_path
        self._kernels = kernels
        self._shapes = stacked_shapes(shards, kernels)
        self._places = places(self._shapes)
        self._mesh = mesh
        self.arrays: Weights = {}
        self.stale = set(shards)  # The paths that have yet to be written.
        self._paths = set(shards)
        self._offloaded: tuple[Any, Any] | None = None  # Arrays in host memory, and their places.

    def require_complete(self) -> None:
        if self.stale:
            raise RuntimeError(
                f"{len(self.stale)} weights, such as {min(self.stale)}, are missing since "
                "sleep(level=2), or since update_weights was interrupted; call it again"
            )

    def read(self, path: str) -> Any:
        """One weight as the devices hold it. It may be the engine's own array, and not a copy."""
        self.require_complete()
        if path not in self._places:
            return self.arrays[path]
        key, index = self._places[path]
        return jax.tree.map(itemgetter(index), self.arrays[key].values)

    def offload(self, *, discard_target: bool) -> None:
        """Move the weights to host memory, or only those that draft, which trainers seldom send."""
        if discard_target:
            discarded = {path for path in self._paths if not path.startswith("mtp.")}
            self.stale.update(discarded)
            for path in [*discarded, ROUGH_OUTPUT]:
                self.arrays.pop(path, None)
        shardings = jax.tree.map(lambda x: x.sharding if x.committed else None, self.arrays)
        self._offloaded = jax.device_get(self.arrays), shardings
        self.arrays.clear()

    def reload(self) -> None:
        if self._offloaded:
            self.arrays.update(jax.device_put(*self._offloaded))
            self._offloaded = None

    def clear(self) -> None:
        self.arrays.clear()
        self._offloaded = None

    def replace(self, paths: Iterable[str], new: Iterable[tuple[str, Any]]) -> None:
        """Replace them one at a time, since a device has no room for two sets."""
        self.stale.update(paths)
        self.stale.update(path for path, (key, _) in self._places.items() if key not in self.arrays)
        for path, weight in new:
            if path in self._places:
                key, index = self._places[path]
                if (
                    key not in self.arrays
                ):  # By now, the copies made to load the embedding are gone.
                    self._allocate_missing_stacks()
                # If the write is interrupted, the donated stack is lost with all of its layers.
                stack = self.arrays.pop(key)
                values = jax.tree.map(partial(_write, index=index), stack.values, weight)
                self.arrays[key] = stack.replace(values=jax.block_until_ready(values))
            else:
                self.arrays[path] = weight
            if path == self._rough_path:
                self.arrays[ROUGH_OUTPUT] = rough_copy(weight)
            self.stale.discard(path)

    def change_dtypes(
        self, shards: Mapping[str, Any], changed: Collection[str], rough_path: str | None
    ) -> None:
        """Make room for the `changed` weights in their new dtypes. They must then be replaced.

        A stack holds one dtype, so the other layers of theirs move to new stacks.
        """
        old_shapes, old_places = self._shapes, self._places
        self._shapes = stacked_shapes(shards, self._kernels)
        self._places = places(self._shapes)
        self._rough_path = rough_path
        if rough_path is None:
            self.arrays.pop(ROUGH_OUTPUT, None)
        self.stale.update(changed)
        broken = {
            key: self.arrays.pop(key)
            for key, shape in old_shapes.items()
            if key in self.arrays and self._shapes.get(key) != shape
        }
        moving = {
            path: (broken[key], index)
            for path, (key, index) in old_places.items()
            if key in broken and path not in self.stale
        }
        layers = (jax.tree.map(itemgetter(at), stack.values) for stack, at in moving.values())
        self.replace(moving, zip(moving, layers, strict=True))

    def _allocate_missing_stacks(self) -> None:
        missing = {key for key, _ in self._places.values()} - set(self.arrays)
        stacks = tuple((key, self._shapes[key]) for key in sorted(missing))
        self.arrays.update(_zeros(stacks, self._mesh))


@partial(jax.jit, static_argnums=(0, 1))
def _zeros(stacks: tuple[tuple[str, Stack], ...], mesh: Mesh | None) -> Weights:
    shapes = dict(stacks)

    def shards() -> Weights:
        return jax.tree.map(jnp.zeros_like, shapes)

    if mesh is None:
        return shards()
    specs = weight_specs(shapes)
    return jax.shard_map(shards, mesh=mesh, in_specs=(), out_specs=specs, check_vma=False)()


@partial(jax.jit, donate_argnums=0)
def _write(stack: Array, weight: Array, index: Int32[Array, ""]) -> Array:
    return jax.lax.dynamic_update_index_in_dim(stack, indexable(weight), index, 0)
