"""Loops over the layers, so that a repeated run of layers is traced and compiled only once.

Qwen3-Next repeats three DeltaNet layers and one attention layer. That becomes a loop over periods
of four layers, whose body itself loops over the three. Layers that fit no pattern run in line.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax import Array
from jaxtyping import Int32

from mtp_jax.ops.residual import Residual
from mtp_jax.quant import LayerIndex


@dataclass(frozen=True)
class LayerCursor:
    """Which layer is running: layer `first`, plus a period for each turn of each enclosing loop."""

    first: int
    loops: tuple[tuple[int, Int32[Array, ""]], ...] = ()  # Each one's period and current turn.

    def index_in(self, stacked: Sequence[int]) -> LayerIndex:
        """The running layer's place in an array that has an entry for each of these layers."""
        start = stacked.index(self.first)
        place: Array | int = start
        for period, turn in self.loops:
            place += turn * (stacked.index(self.first + period) - start)
        return LayerIndex.of(place)


FIRST_LAYER = LayerCursor(first=0)

Body = Callable[[Int32[Array, ""], Residual], Residual]
Loop = Callable[[int, Body, Residual], Residual]
"""`loop(times, body, stream)` runs `stream = body(turn, stream)` for each turn."""


class Repeat(NamedTuple):
    """The next `period * times` layers are repeats of the same `period` kinds."""

    period: int
    times: int


def longest_repeat(kinds: Sequence[Hashable]) -> Repeat:
    """The repeat at the start of `kinds` that covers most layers, with the shortest period."""
    best = Repeat(period=1, times=1)
    for period in range(1, len(kinds) // 2 + 1):
        count = 1
        while kinds[count * period : (count + 1) * period] == kinds[:period]:
            count += 1
        if count > 1 and period * count > best.period * best.times:
            best = Repeat(period, count)
    return best
