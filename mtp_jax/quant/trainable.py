"""A matrix that is being trained: its rounded value, and the parameters that get its gradient."""

from typing import Any, NamedTuple

from flax import struct
from jax import Array, lax
from jaxtyping import Float32, Shaped


class LowRank(NamedTuple):
    """A LoRA adapter. The matrix is a frozen one plus `b @ a`."""

    a: Float32[Array, "rank n"]
    b: Float32[Array, "m rank"]


class Trainable(struct.PyTreeNode):
    """Operations read only `value`, and their backward passes give a gradient only to `source`.

    So rounding counts as the identity, and a gradient is never rounded or stored as bfloat16.
    """

    value: Shaped[Array, "..."]  # Unquantised, as the engine holds it.
    source: Any  # The float32 matrix, a `LowRank`, or None if it is frozen.

    @staticmethod
    def of(weight: Any) -> "Trainable":
        """A bare array becomes its own source."""
        if isinstance(weight, Trainable):
            return weight
        return Trainable(lax.stop_gradient(weight), weight)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape
