"""Groups a few hundred tokens into tiles of one expert each, as `Tiles` does, in two launches.

1. `count_choices` counts the choices of an expert. Its grid is (expert).
2. `dispatch` finds the row of a choice, and copies the token there. Its grid is (token, choice).

Every program reads all of the choices, so that the programs need not communicate.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import BFloat16, Int32

from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.mosaic import THREADS, Ref, load_strided
from mtp_jax.ops.tiles import most_tiles

MAX_DISPATCHED = 4096
"""The work grows with the square of the number of choices, which must also fit in registers."""


def dispatch(
    x: BFloat16[Array, "terms T H"],
    chosen: Int32[Array, " padded"],
    per_token: int,
    experts: int,
    height: int,
    interpret: bool,
) -> tuple[BFloat16[Array, "terms rows H"], Int32[Array, " tiles"], Int32[Array, "T R"]]:
    """Return the rows of all tiles, each tile's expert or -1, and each choice's row or -1.

    A choice of -1 gets no row. The spare rows of a tile are not written.
    """
    terms, tokens, width = x.shape
    choices = tokens * per_token
    tiles = most_tiles(choices, experts, height)
    padded_experts = pl.cdiv(experts, THREADS) * THREADS

    def chosen_before(chosen: Ref, expert: Array, end: Array | int) -> Array:
        is_before = mosaic.strided_iota(chosen.shape[0]) < end
        return ((load_strided(chosen) == expert) & is_before).astype(jnp.int32).sum()

    def tiles_before(tile_counts: Ref, expert: Array | int) -> Array:
        is_before = mosaic.strided_iota(padded_experts) < expert
        return jnp.where(is_before, load_strided(tile_counts), 0).sum()

    def count_choices(chosen: Ref, tile_counts: Ref) -> None:
        expert = lax.axis_index("expert")
        tile_counts[expert] = lax.div(chosen_before(chosen, expert, choices) + height - 1, height)

    def dispatch(
        x: Ref, chosen: Ref, tile_counts: Ref, rows: Ref, owners: Ref, places: Ref
    ) -> None:
        token, choice = lax.axis_index("token"), lax.axis_index("choice")
        index = token * per_token + choice
        expert = chosen[index]
        place = tiles_before(tile_counts, expert) * height + chosen_before(chosen, expert, index)
        places[token, choice] = jnp.where(expert >= 0, place, -1)

        @pl.when((index >= tiles_before(tile_counts, experts)) & (index < tiles))
        def _() -> None:
            owners[index] = jnp.int32(-1)

        @pl.when((expert >= 0) & (lax.rem(place, height) == 0))
        def _() -> None:
            owners[lax.div(place, height)] = expert

        @pl.when(expert >= 0)
        def _() -> None:
            for term in range(terms):
                rows[term, place] = load_strided(x.at[term, token])

    grid = {"expert": experts}
    count = mosaic.launch(count_choices, mosaic.integers(padded_experts), grid, interpret=interpret)
    rows = mosaic.floats(terms, tiles * height, width, narrow=True)
    outputs = rows, mosaic.integers(tiles), mosaic.integers(tokens, per_token)
    grid = {"token": tokens, "choice": per_token}
    return mosaic.launch(dispatch, outputs, grid, interpret=interpret)(x, chosen, count(chosen))
