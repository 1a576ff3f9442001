"""The routed experts: two matmuls on tiles of tokens that chose one expert.

In decoding, two small kernels before them route the tokens and fill the tiles. Which tile a token
lands in, and where, changes none of its bits.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import BFloat16, Bool, Float32, Int32

from mtp_jax.ops import Numerics
from mtp_jax.ops.dense import bfloat16_terms, no_fma
from mtp_jax.ops.experts import Router
from mtp_jax.ops.pallas import matmul, mosaic
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import ROWS, THREADS, Ref, spread
from mtp_jax.ops.residual import ExpertOutputs, LazyResidual
from mtp_jax.ops.storage import Matrix
from mtp_jax.ops.tiles import Tiles

_HEIGHT = 8  # Of a tile, in decoding.
_MOST_DEALT = 1024  # Choices. `_deal` gives each a tile, used or not; beyond this XLA packs them.


@jit("numerics", "interpret")
def routed_experts(
    x: Float32[Array, "T H"],
    gate_up: Matrix,
    down: Matrix,
    chosen: Int32[Array, "T R"],
    routing_weights: Float32[Array, "T R"],
    live: Bool[Array, "T R"],
    numerics: Numerics,
    *,
    interpret: bool,
) -> Float32[Array, "T H"]:
    tiles = Tiles.of(chosen, live, down.shape[0], 64 if numerics.prefill else _HEIGHT)
    filled = _terms(x[tiles.tokens.ravel()], numerics)
    results = _run(filled, tiles.experts, gate_up, down, numerics, interpret)
    return ExpertOutputs(results, tiles.places, routing_weights).materialize()


@jit("router", "numerics", "interpret")
def mixture(
    x: Float32[Array, "T H"],
    scores: Float32[Array, "T E"],
    live: Bool[Array, " T"],
    first: Int32[Array, ""],
    gate_up: Matrix,
    down: Matrix,
    router: Router,
    numerics: Numerics,
    *,
    interpret: bool,
) -> LazyResidual:
    chosen, routing_weights = _route(scores, live, first, down.shape[0], router, interpret)
    terms = _terms(x, numerics)
    if routing_weights.size <= _MOST_DEALT and x.shape[1] % THREADS == 0:
        filled, experts, places = _deal(terms, chosen, router.count, interpret)
    else:
        chosen = chosen[: routing_weights.size].reshape(routing_weights.shape)
        tiles = Tiles.of(chosen, chosen >= 0, down.shape[0], _HEIGHT)
        filled = terms[:, tiles.tokens.ravel()]
        experts = tiles.experts
        places = tiles.places
    return LazyResidual(
        (
            ExpertOutputs(
                _run(filled, experts, gate_up, down, numerics, interpret), places, routing_weights
            ),
        )
    )


def _terms(x: Float32[Array, "T n"], numerics: Numerics) -> BFloat16[Array, "terms T n"]:
    return bfloat16_terms(x, 3 if numerics.exact else 1)


def _route(
    scores: Float32[Array, "T E"],
    live: Bool[Array, " T"],
    first: Int32[Array, ""],
    held: int,
    router: Router,
    interpret: bool,
) -> tuple[Int32[Array, " padded"], Float32[Array, "T R"]]:
    """Each choice's place in the stacks, or -1, token after token; and its share."""
    tokens, experts = scores.shape
    count = router.count

    def route(scores: Ref, live: Ref, first: Ref, chosen: Ref, routing_weights: Ref) -> None:
        token = lax.axis_index("token")
        best = []
        left = own = spread(scores.at[token])
        number = mosaic.numbered(len(own))
        for choice in range(count):
            best.append(left.max())
            expert = jnp.where(left == best[-1], number, experts - 1).min()  # In range, if NaN.
            left = jnp.where(number == expert, -jnp.inf, left)
            place = expert - first[0]
            here = (live[token] > 0) & (place >= 0) & (place < held)
            chosen[token * count + choice] = jnp.where(here, place, -1)
        weights = [no_fma(jnp.exp(score - best[0])) for score in best]
        mass = sum(weights) if router.renormalise else no_fma(jnp.exp(own - best[0])).sum()
        for choice, weight in enumerate(weights):
            routing_weights[token, choice] = weight / mass

    outputs = (
        mosaic.integers(tokens * count + -tokens * count % THREADS),
        mosaic.floats(tokens, count),
    )
    scores = jnp.pad(scores, ((0, 0), (0, -experts % THREADS)), constant_values=-jnp.inf)
    return mosaic.launch(route, outputs, {"token": tokens}, interpret=interpret)(
        scores, live.astype(jnp.int32), first[None]
    )


def _deal(
    x: BFloat16[Array, "terms T H"], chosen: Int32[Array, " padded"], count: int, interpret: bool
) -> tuple[BFloat16[Array, "terms rows H"], Int32[Array, " tiles"], Int32[Array, "T R"]]:
    """The tiles' rows, each tile's expert or -1, and each choice's row or -1.

    A program counts the choices that would come before its own if all were sorted by expert. That
    number is its tile, which it leaves unused unless its choice is the first of a tile's eight.
    """
    terms, tokens, width = x.shape
    tiles = tokens * count
    grid = {"token": tokens, "choice": count}

    def deal(x: Ref, chosen: Ref, filled: Ref, experts: Ref, places: Ref) -> None:
        token, choice = map(lax.axis_index, grid)
        index = token * count + choice
        every = spread(chosen)
        expert = chosen[index]
        number = mosaic.numbered(len(every))
        rank = ((every == expert) & (number < index)).astype(jnp.int32).sum()
        tile = rank + ((every < expert) & (number < tiles)).astype(jnp.int32).sum()
        row = lax.rem(rank, _HEIGHT)
        place = (tile - row) * _HEIGHT + row
        experts[tile] = jnp.where(row == 0, expert, -1)
        places[token, choice] = jnp.where(expert >= 0, place, -1)
        for term in range(terms):
            filled[term, place] = spread(x.at[term, token])

    filled = mosaic.floats(terms, tiles * _HEIGHT, width, narrow=True)
    outputs = filled, mosaic.integers(tiles), mosaic.integers(tokens, count)
    return mosaic.launch(deal, outputs, grid, interpret=interpret)(x, chosen)


def _run(
    filled: BFloat16[Array, "terms rows H"],
    experts: Int32[Array, " tiles"],
    gate_up: Matrix,
    down: Matrix,
    numerics: Numerics,
    interpret: bool,
) -> Float32[Array, "rows H"]:
    rows = filled.shape[1]

    def times(x: Array, stack: Matrix, halves: int) -> Array:
        block = (rows // len(experts), matmul.step_of(stack))
        width = stack.shape[1] // halves

        def expert_matmul(x: Ref, stack: Matrix, experts: Ref, out: Ref) -> None:
            tile = lax.axis_index("tile")
            top = lax.axis_index("part") * ROWS
            own = [(stack, experts[tile], top + half * width) for half in range(halves)]

            @pl.when(experts[tile] >= 0)
            def _() -> None:
                matmul.store(matmul.multiply(x, tile, block, interpret, own), out, 0, tile, top)

        out = mosaic.floats(1, rows, width, narrow=halves > 1 and not numerics.exact)
        grid = {"part": width // ROWS, "tile": len(experts)}
        launched = mosaic.launch(expert_matmul, out, grid, interpret=interpret)
        return launched(x, matmul.typed(stack), experts)[0].astype(jnp.float32)

    return times(_terms(times(filled, gate_up, 2), numerics), down, 1)
