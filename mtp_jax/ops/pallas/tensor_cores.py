"""Matmuls on the tensor cores, whose instruction is wgmma on Hopper and mma on other cards.

They take bfloat16. A float32 operand is therefore split into terms: a few bfloat16 arrays that add
up to it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float32

from mtp_jax.ops import Numerics
from mtp_jax.ops.pallas import architecture, mma, mosaic
from mtp_jax.ops.pallas.mosaic import ROWS, Ref, load_tile, plgpu, shared
from mtp_jax.ops.pallas.tuning import Tiling

STRIP = 64  # The inputs that are widened at a time, while the tensor cores multiply those before.
EXACT_TERMS = 3  # So many terms hold all the bits of a float32.


def terms_of(numerics: Numerics) -> int:
    """The number of terms that stand for an activation."""
    return EXACT_TERMS if numerics.exact else 1


def split(x: Float32[Array, "*shape"], count: int) -> list[Array]:
    """Split `x` into `count` bfloat16 terms, largest first."""
    terms = [x.astype(jnp.bfloat16)]
    for _ in range(count - 1):
        x -= terms[-1].astype(jnp.float32)
        terms.append(x.astype(jnp.bfloat16))
    return terms


def _pairs(left: Sequence[Any], right: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """The pairs of terms whose products are large enough to matter, from the smallest up."""
    for depth in reversed(range(max(len(left), len(right)))):
        for index, term in enumerate(left):
            if 0 <= depth - index < len(right):
                yield term, right[depth - index]


def _through_memory(use: Callable[[list[Ref]], Array], terms: Sequence[Any]) -> Array:
    """Call `use` with the terms in shared memory, where they are put if they are in registers."""

    def run(*buffers: Ref) -> Array:
        for buffer, term in zip(buffers, terms, strict=True):
            buffer[...] = term
        return use(list(buffers))

    if isinstance(terms[0], Array):
        return pl.run_scoped(run, *(shared(x.shape, x.dtype) for x in terms))
    return use(list(terms))


def spare_tiles(tiling: Tiling, interpret: bool) -> Any:
    """Describe the memory for `TensorCores.spare`, if any is needed."""
    if interpret and tiling.warpgroups > 1:
        return shared((tiling.warpgroups, ROWS, STRIP), jnp.bfloat16)
    return None


class Wgmma(NamedTuple):
    """Hopper's tensor cores, which work asynchronously and read shared memory themselves.

    jax 0.11's interpreter cannot multiply from registers, so there the left operand goes through
    shared memory. One of several warpgroups cannot allocate that by itself, and uses a `spare`.
    """

    interpret: bool
    spare: Ref | None

    def operand(self, ref: Ref, count: int) -> list[Any]:
        """Return a tile as terms for `product`. Only float32 needs `count` of them."""
        return [ref] if ref.dtype == jnp.bfloat16 else split(load_tile(ref), count)

    def product(
        self, left: Sequence[Any], right: Sequence[Any], *, transposed: bool
    ) -> Float32[Array, "64 n"]:
        """Compute `left @ right`, or `left @ right.T`.

        Each operand is a list of terms, in registers or in shared memory.
        """

        def accumulate(rights: list[Ref], acc: Ref) -> Array:
            for a, b in _pairs(left, rights):
                self._start(acc, a, b.transpose((1, 0)) if transposed else b)
            return acc[...]

        def multiply(rights: list[Ref]) -> Array:
            # This fence shows our writes to the tensor cores, and orders our reads before any TMA.
            mosaic.fence()
            shape = ROWS, right[0].shape[0 if transposed else 1]
            return pl.run_scoped(partial(accumulate, rights), plgpu.ACC(shape))

        return _through_memory(multiply, right)

    def widening_product(
        self, widen: Callable[[int], Array], starts: Sequence[int], right: Sequence[Ref]
    ) -> Float32[Array, "64 n"]:
        """Compute `left @ right.T` over the strips that begin at `starts`.

        `widen` makes a strip of `left` as floats. Nothing waits until the last strip.
        """

        def accumulate(acc: Ref) -> Array:
            for start in starts:
                widened = widen(start).astype(jnp.bfloat16)
                for term in reversed(right):
                    self._start(acc, widened, term.at[:, start : start + STRIP].transpose((1, 0)))
            mosaic.fence()  # This orders our reads before any TMA.
            return acc[...]

        return pl.run_scoped(accumulate, plgpu.ACC((ROWS, right[0].shape[0])))

    def _start(self, acc: Ref, left: Any, right: Ref) -> None:
        """Start to add `left @ right` to `acc`."""

        def through_memory(buffer: Ref) -> None:
            buffer[...] = left
            mosaic.fence()
            plgpu.wgmma(acc, buffer, right)

        if not (self.interpret and isinstance(left, Array)):
            plgpu.wgmma(acc, left, right)
        elif self.spare is None:
            pl.run_scoped(through_memory, shared(left.shape, left.dtype))
        else:
            through_memory(self.spare)


class _Term(NamedTuple):
    """One of the terms of a float32 tile. It is split only once it is known in what layout."""

    tile: Ref
    rank: int


class Mma(NamedTuple):
    """The tensor cores of other cards, with the methods of `Wgmma`.

    They take both operands in registers, and every warp needs all of the right one. A left operand
    may be in global memory too.
    """

    interpret: bool

    def operand(self, ref: Ref, count: int) -> list[Any]:
        return [ref] if ref.dtype == jnp.bfloat16 else [_Term(ref, rank) for rank in range(count)]

    def product(
        self, left: Sequence[Any], right: Sequence[Any], *, transposed: bool
    ) -> Float32[Array, "64 n"]:
        def multiply(rights: list[Any]) -> Array:
            total = None
            for some_left, some_right in [(left, rights)] if transposed else _by_16(left, rights):
                for a, b in _pairs(some_left, some_right):
                    total = self._add(total, a, b, transposed)
            return _finish(total)

        return _through_memory(multiply, right)

    def widening_product(
        self, widen: Callable[[int], Array], starts: Sequence[int], right: Sequence[Ref]
    ) -> Float32[Array, "64 n"]:
        total = None
        for start in starts:
            widened = widen(start).astype(jnp.bfloat16)
            for term in reversed(right):
                total = self._add(total, widened, term.at[:, start : start + STRIP], True)
        return _finish(total)

    def _add(self, total: Any, left: Any, right: Any, transposed: bool) -> Float32[Array, "64 n"]:
        """Add the product of two terms to `total`, which is None at first."""
        layout = mma.UNPAIRED_RIGHT if isinstance(right, _Term) and not transposed else mma.RIGHT
        right = _in_registers(right, layout, transposed)
        if total is None:
            total = mosaic.filled((ROWS, right.shape[1]), 0, mma.RESULT)
        return mma.add_product(total, _in_registers(left), right, layout, self.interpret)


def _by_16(left: Sequence[Array], right: Sequence[Any]) -> Iterator[tuple[list[Any], list[Any]]]:
    """Cut a product's inputs into those of single instructions, so that few are live at once."""
    for start in range(0, left[0].shape[1], 16):
        some = slice(start, start + 16)
        rows = [
            x._replace(tile=x.tile.at[some]) if isinstance(x, _Term) else x.at[some] for x in right
        ]
        yield [term[:, some] for term in left], rows


def _in_registers(term: Any, layout: Any = mosaic.TILE, transposed: bool = False) -> Array:
    if isinstance(term, Array):
        return term
    tile, rank = term if isinstance(term, _Term) else (term, 0)
    loaded = mosaic.load(tile.transpose((1, 0)) if transposed else tile, layout)
    return split(loaded, rank + 1)[rank] if isinstance(term, _Term) else loaded


def _finish(total: Any) -> Float32[Array, "64 n"]:
    mosaic.fence()  # This orders our reads before any TMA.
    return plgpu.layout_cast(total, mosaic.TILE)


TensorCores = Wgmma | Mma


def of_warpgroup(warpgroup: Array | int, spares: Ref | None, interpret: bool) -> TensorCores:
    if not architecture.target().has_wgmma:
        return Mma(interpret)
    return Wgmma(interpret, None if spares is None else spares.at[warpgroup])
