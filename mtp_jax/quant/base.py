"""The interface of a weight format.

A weight is a matrix of [outputs, inputs], or a stack of them with one for each expert. On its way
to a device it takes three shapes:

1. In a checkpoint, each matrix is one or more *tensors*, such as its values and their scales.
2. In host memory, a weight is a few *row arrays*. Each has the weight's leading axes, and so one
   row for each output, but a last axis of any length. The loader can therefore reorder rows and
   stack experts without knowing what the rows mean.
3. On a device, a weight is a bare array if it is unquantised, and a `QuantizedWeight` otherwise.

A `WeightFormat` converts between them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float32, Int, Int32, Shaped

from mtp_jax.quant.layered import Layered
from mtp_jax.quant.trainable import Trainable

Shape = tuple[int, ...]
RowArrays = Mapping[str, np.ndarray]
"""A weight in host memory, as row arrays under names that its format chooses."""
ShardIndices = Sequence[Int[np.ndarray, "..."]]
"""For each axis of a weight, the indices that one device holds."""
Noise = Callable[..., np.ndarray]
"""`noise(shape, dtype=float32, spread=1)` gives reproducible, normally distributed values."""

FLOAT_TENSORS = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32}
"""The dtypes of unquantised tensors, under their safetensors names."""


@runtime_checkable
class StoredTensor(Protocol):
    """A tensor in a checkpoint. Nothing is read until `whole` or `slices` is called."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> str:
        """As safetensors spells it, such as `BF16`."""

    def whole(self) -> np.ndarray: ...

    def slices(self) -> Iterator[tuple[int, np.ndarray]]:
        """Slices of bounded size along the leading axis, each after the index where it starts."""


Tensors = Mapping[str, StoredTensor]


class TensorSpec(NamedTuple):
    """The shape that a tensor must have, and the safetensors dtypes that it may have."""

    shape: Shape
    dtypes: tuple[str, ...]

    def fits(self, shape: Shape) -> bool:
        """Libraries differ in the axes of size 1 that they give to scales."""
        is_scale = not self.shape or self.shape[1:] == (1,) or shape[1::2] == (1, 1)
        return shape == self.shape or (is_scale and _squeezed(shape) == _squeezed(self.shape))


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


class QuantizedWeight(struct.PyTreeNode):
    """A quantised weight on a device. Its fields are the arrays that define it.

    Every field has as many axes as the weight, and gains a leading one when layers are stacked, so
    `shape` must be derived from the fields. On a mesh each field is concatenated along the
    weight's sharded axis, and programs see one device's shard.
    """

    @property
    def shape(self) -> Shape:
        """The shape of the dequantised weight."""
        raise NotImplementedError

    def dequantize(self) -> Float32[Array, "*E m n"]:
        """The values that the weight stands for."""
        raise NotImplementedError

    def randomized(
        self,
        normal: Float32[Array, " period"],
        spread: Float32[Array, ""],
        tile: Callable[[Array], Array],
    ) -> Self:
        """A random weight with this one's shapes and with a standard deviation of about `spread`.

        The fields of `self` are only shapes and dtypes. `normal` holds standard normal draws, and
        `tile` repeats an array of that length until it has the weight's shape.
        """
        raise NotImplementedError

    def leading_rows(self, count: int) -> Self:
        """At least the first `count` rows. Override this if rows share an entry of a field."""
        return jax.tree.map(lambda field: field[:count], self)

    def gather_rows(self, rows: Int32[Array, "*T"]) -> Float32[Array, "*T n"]:
        """The given rows, dequantised. Override this if rows share an entry of a field."""
        gathered = jax.tree.map(lambda field: field[rows.ravel()], self)
        return gathered.dequantize().reshape(*rows.shape, self.shape[-1])


Matrix = Array | QuantizedWeight | Layered | Trainable
"""A weight of any format on a device: [outputs, inputs], or such a matrix for each expert."""


class WeightFormat(ABC):
    """How weights of one format are read, sharded and written.

    Subclasses are frozen dataclasses. Below, `name` is the name that a matrix would have in an
    unquantised checkpoint, such as `model.layers.0.mlp.up_proj.weight`.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """The format's name, for messages."""

    def __str__(self) -> str:
        return self.name

    def for_native(self) -> Self:
        """This format, with the layout on a device that the C++ kernels read."""
        return self

    @abstractmethod
    def tensor_specs(self, name: str, shape: Shape) -> dict[str, TensorSpec]:
        """The tensors that make up a matrix of `shape`. The loader checks them before reading."""

    @abstractmethod
    def row_arrays(self, shape: Shape) -> dict[str, jax.ShapeDtypeStruct]:
        """The row arrays that hold a weight of `shape` in host memory."""

    @abstractmethod
    def read(self, name: str, tensors: Tensors) -> Iterator[tuple[str, int, np.ndarray]]:
        """Read a matrix, as (row array's name, start on the leading axis, slice of that array)."""

    @abstractmethod
    def abstract(self, shape: Shape, *, row_run: int | None = None, experts: bool = False) -> Any:
        """A device's shard of `shape`, with a `jax.ShapeDtypeStruct` in place of each array.

        If the loader rearranges rows, it keeps them together in aligned runs of `row_run`.
        `experts` says that the weight is a stack of experts.
        """

    @abstractmethod
    def shard(self, arrays: RowArrays, indices: ShardIndices, like: Any) -> Any:
        """One device's shard of a weight, as NumPy arrays in `like`, which `abstract` gave."""

    @abstractmethod
    def decode(self, arrays: RowArrays) -> Float32[np.ndarray, "..."]:
        """The values that row arrays stand for, computed on the host."""

    @abstractmethod
    def encode(
        self, name: str, values: Float32[np.ndarray, "..."], existing: Tensors
    ) -> dict[str, np.ndarray]:
        """The tensors that store `values`, with dtypes that suit the `existing` checkpoint."""

    @abstractmethod
    def example(self, shape: Shape, noise: Noise) -> Any:
        """A random weight made of NumPy arrays, on which kernels are checked."""


class QuantizedFormat(WeightFormat):
    """A format whose weights are `QuantizedWeight`s."""

    @property
    @abstractmethod
    def label(self) -> str:
        """The short name that messages use, such as `FP8`."""


def beside(name: str, tensor: str) -> str:
    """The name of another tensor in the module of the matrix `name`."""
    return f"{name.removesuffix('.weight')}.{tensor}"


def take(array: Shaped[np.ndarray, "..."], indices: ShardIndices) -> Shaped[np.ndarray, "..."]:
    """Select `indices` along each axis. An array that is wanted whole is not copied."""
    for axis, wanted in enumerate(indices):
        if len(wanted) != array.shape[axis]:
            array = array.take(wanted, axis)
    return array
