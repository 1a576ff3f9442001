"""One layer's weight, given as the stack of all layers' weights and an index into it.

Kernels read the weight where it lies. Slicing it out first would copy it at every step.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Int32


class LayerIndex(struct.PyTreeNode):
    """The running layer's place in a stack.

    It is an array of one element, which a kernel takes as an argument. So all layers share one
    compiled kernel, and `value` works on the kernel's reference too.
    """

    place: Int32[Array, " 1"]

    @staticmethod
    def of(place: Int32[Array, ""] | int) -> "LayerIndex":
        return LayerIndex(jnp.full(1, place, jnp.int32))

    @property
    def value(self) -> Int32[Array, ""]:
        return self.place[0]


class Layered(struct.PyTreeNode):
    """The weight `stack[index.value]`.

    The stack is an array or a `QuantizedWeight`, with a leading axis of layers.
    """

    stack: Any
    index: LayerIndex

    @staticmethod
    def of(weight: Any) -> "Layered":
        """View any weight this way. A bare one becomes a stack of one."""
        if isinstance(weight, Layered):
            return weight
        return Layered(jax.tree.map(lambda array: array[None], weight), LayerIndex.of(0))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]


def one_layer(weight: Any) -> Any:
    """The weight itself, sliced out of its stack if it is `Layered`."""
    if not isinstance(weight, Layered):
        return weight
    place = weight.index.value
    return jax.tree.map(lambda array: array[place], weight.stack)
