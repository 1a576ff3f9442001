"""Dispatch for a mixture of experts: groups tokens into tiles that a GPU runs in parallel."""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Int32


def most_tiles(choices: int, experts: int, height: int) -> int:
    """Only the last tile of each expert can have spare rows."""
    return min(choices, experts + choices // height)


class Tiles(struct.PyTreeNode):
    """Each tile holds up to `height` tokens that chose one expert. The tiles in use come first."""

    experts: Int32[Array, " tiles"]  # -1 for a tile that is not in use.
    tokens: Int32[Array, "tiles height"]  # A spare row holds token 0.
    places: Int32[Array, "T R"]  # Each choice's index in `tokens.ravel()`, or -1 if it is not live.

    @staticmethod
    def of(
        chosen: Int32[Array, "T R"], live: Bool[Array, "T R"], experts: int, height: int
    ) -> "Tiles":
        max_tiles = most_tiles(chosen.size, experts, height)
        token_chose = ((chosen[..., None] == jnp.arange(experts)) & live[..., None]).any(1)
        running_count = token_chose.cumsum(0, dtype=jnp.int32)  # [T, E]
        tiles_per_expert = (running_count[-1] + height - 1) // height
        ends = tiles_per_expert.cumsum()
        first_rows = (ends - tiles_per_expert)[chosen] * height
        places = first_rows + jnp.take_along_axis(running_count, chosen, 1) - 1
        discard = max_tiles * height  # An extra row receives the choices that are not live.
        tokens = jnp.zeros(discard + 1, jnp.int32)
        targets = jnp.where(live, places, discard)
        tokens = tokens.at[targets].set(jnp.arange(len(chosen))[:, None])
        tile = jnp.arange(max_tiles)
        return Tiles(
            experts=jnp.where(tile < ends[-1], (ends <= tile[:, None]).sum(1), -1),
            tokens=tokens[:-1].reshape(max_tiles, height),
            places=jnp.where(live, places, -1),
        )
