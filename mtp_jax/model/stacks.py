"""Weights stacked by layer, so that a program has few arguments and can loop over the layers.

Weights of the target model's layers that have the same name, shape and format form one `Stack`.
In a dict of weights it stands under the path of its first layer's weight. A large matrix that
the kernels cannot index in place stays by itself, and its layer is then traced by itself too.

A repeated run of layers is traced and compiled only once. Qwen3-Next repeats three DeltaNet layers
and one attention layer. That becomes a loop over periods of four layers, whose body itself loops
over the three. Layers that fit no pattern run in line.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from flax import struct
from jax import Array
from jaxtyping import Int32

from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.residual import Residual
from mtp_jax.quant import LayerIndex
from mtp_jax.quant.storage import size_in_bytes, stored_dtype

_IN_A_LAYER = re.compile(r"layers\.(\d+)\.(.+)")
_CHEAP_COPY_BYTES = 1 << 18


class Stack(struct.PyTreeNode):
    """One weight of several layers. Each array in `values` has a leading axis of those layers."""

    values: Any
    layers: tuple[int, ...] = struct.field(pytree_node=False)


def stacked_shapes(shapes: Mapping[str, Any], kernels: Kernels) -> dict[str, Any]:
    """Stack weights that are given by their shapes and dtypes. Those outside the layers remain."""
    stacked = {}
    groups = defaultdict(list)
    for path, weight in shapes.items():
        found = _IN_A_LAYER.fullmatch(path)
        if found and not _is_costly_to_index(weight, kernels):
            groups[found[2], weight].append(int(found[1]))
        else:
            stacked[path] = weight
    for (name, weight), layers in groups.items():
        stacked[f"layers.{layers[0]}.{name}"] = _stack_of(weight, tuple(layers))
    return stacked


def places(weights: Mapping[str, Any]) -> dict[str, tuple[str, int]]:
    """For the path of each stacked weight, the key of its stack and its index in that."""
    found = {}
    for key, weight in weights.items():
        if isinstance(weight, Stack):
            _, _, name = key.split(".", 2)
            for index, layer in enumerate(weight.layers):
                found[f"layers.{layer}.{name}"] = key, index
    return found


def _is_costly_to_index(weight: Any, kernels: Kernels) -> bool:
    """XLA's own matmul copies its matrix out of a stack, which can double the time of a decode."""
    is_large_matrix = len(weight.shape) == 2 and size_in_bytes(weight) > _CHEAP_COPY_BYTES
    return is_large_matrix and not kernels.indexes_in_place(weight)


def _stack_of(weight: Any, layers: tuple[int, ...]) -> Stack:
    def with_layers(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(layers), *array.shape), stored_dtype(array.dtype))

    return Stack(jax.tree.map(with_layers, weight), layers)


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
