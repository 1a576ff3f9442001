"""Grouping the router's choices by expert, into tiles that a GPU runs side by side."""

from functools import reduce

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float32, Int32

from mtp_jax.ops.dense import rounded


class Tiles(struct.PyTreeNode):
    """Each tile holds tokens that chose one expert. Only the first `count` tiles are in use."""

    count: Int32[Array, ""]
    experts: Int32[Array, " tiles"]
    tokens: Int32[Array, "tiles height"]  # A spare row holds token 0.
    places: Int32[Array, "T R"]  # Of each choice, among the rows of all tiles.

    @staticmethod
    def of(
        chosen: Int32[Array, "T R"], live: Bool[Array, "T R"], experts: int, height: int
    ) -> "Tiles":
        most = min(chosen.size, experts + chosen.size // height)
        wants = ((chosen[..., None] == jnp.arange(experts)) & live[..., None]).any(1)
        so_far = wants.cumsum(0, dtype=jnp.int32)
        needed = (so_far[-1] + height - 1) // height
        ends = needed.cumsum()
        places = (ends - needed)[chosen] * height + jnp.take_along_axis(so_far, chosen, 1) - 1
        tokens = jnp.zeros(most * height + 1, jnp.int32)  # The last takes the dead choices.
        tokens = tokens.at[jnp.where(live, places, most * height)].set(
            jnp.arange(len(chosen))[:, None]
        )
        return Tiles(
            count=ends[-1],
            experts=(ends[:-1] <= jnp.arange(most)[:, None]).sum(1),
            tokens=tokens[:-1].reshape(most, height),
            places=jnp.where(live, places, 0),
        )

    def mix(
        self,
        results: Float32[Array, "tiles height H"],
        shares: Float32[Array, "T R"],
        live: Bool[Array, "T R"],
    ) -> Float32[Array, "T H"]:
        """Each token's weighted sum, in the order of its choices."""
        chosen = results[jnp.divmod(self.places.T, results.shape[1])]
        return reduce(
            jnp.add, jnp.where(live.T[..., None], rounded(chosen * shares.T[..., None]), 0)
        )
