"""Weights stacked by layer, so that a program has few arguments and can loop over the layers.

Weights of the target model's layers that have the same name, shape and format form one `Stack`.
In a dict of weights it stands under the path of its first layer's weight. A large matrix that
the kernels cannot index in place stays by itself, and its layer is then traced by itself too.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
from flax import struct

from mtp_jax.ops.kernels import Kernels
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
