"""Grouping the router's choices by expert, into tiles that a GPU runs side by side."""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Int32


class Tiles(struct.PyTreeNode):
    """Each tile holds tokens that chose one expert. Those in use come first."""

    experts: Int32[Array, " tiles"]  # -1 for a tile that is not in use.
    tokens: Int32[Array, "tiles height"]  # A spare row holds token 0.
    places: Int32[Array, "T R"]  # Of each choice, among the rows of all tiles; or -1 if it is dead.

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
        tile = jnp.arange(most)
        return Tiles(
            experts=jnp.where(tile < ends[-1], (ends <= tile[:, None]).sum(1), -1),
            tokens=tokens[:-1].reshape(most, height),
            places=jnp.where(live, places, -1),
        )
