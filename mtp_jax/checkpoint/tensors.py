"""A checkpoint's tensor, whether it is in a file or in memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtp_jax.errors import InputError, first_line
from mtp_jax.quant.base import FLOAT_TENSORS

DTYPES: dict[str, Any] = {
    **FLOAT_TENSORS,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F64": np.float64,
    "BOOL": np.bool_,
    "F8_E5M2": jnp.float8_e5m2,
    "I8": np.int8,
    "I16": np.int16,
    "I32": np.int32,
    "I64": np.int64,
    "U8": np.uint8,
    "U16": np.uint16,
    "U32": np.uint32,
    "U64": np.uint64,
}
"""The safetensors dtypes that can be read and copied. A weight's format says which it may have."""


@dataclass(frozen=True)
class Tensor(ABC):
    """A tensor's shape and safetensors dtype, and a way to read it."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(DTYPES[self.dtype]).itemsize

    @abstractmethod
    def whole(self) -> np.ndarray: ...

    def slices(self) -> Iterator[tuple[int, np.ndarray]]:
        """Slices along the leading axis, each after the index where it starts."""
        yield 0, self.whole()

    def on_device(self) -> jax.Array | None:
        """The tensor as a JAX array, unless it is in a file or in host memory."""
        return None


@dataclass(frozen=True)
class ArrayTensor(Tensor):
    array: Any

    def whole(self) -> np.ndarray:
        return np.asarray(self.array)

    def on_device(self) -> jax.Array | None:
        return self.array if isinstance(self.array, jax.Array) else None


@dataclass(frozen=True)
class ComputedTensor(Tensor):
    """One that is made on a device each time that it is read."""

    compute: Callable[[], jax.Array]

    def whole(self) -> np.ndarray:
        return np.asarray(self.compute())

    def on_device(self) -> jax.Array:
        return self.compute()


class LazyArrays(Mapping[str, jax.Array]):
    """Arrays that may not all fit at once, and so are computed only when they are read."""

    @abstractmethod
    def tensor(self, name: str) -> ComputedTensor:
        """Describes an array without computing it."""


def array_tensor(name: str, array: Any) -> Tensor:
    """Wrap a JAX or NumPy array or a torch tensor, which may come from the user."""
    if not isinstance(array, jax.Array | np.ndarray):
        array = _from_dlpack(name, array)
    if isinstance(array, jax.Array) and array.is_deleted():
        raise InputError(f"{name} has been deleted, or donated to a program")
    return ArrayTensor(tuple(array.shape), spelled(array.dtype), array)


def spelled(dtype: Any) -> str:
    """A dtype as safetensors names it."""
    return next((spelling for spelling in DTYPES if dtype == DTYPES[spelling]), str(dtype))


def _from_dlpack(name: str, tensor: Any) -> jax.Array:
    """torch exports no tensor that records gradients, and JAX imports none that has gaps."""
    if not hasattr(tensor, "__dlpack__"):
        raise InputError(
            f"{name} must be a JAX or NumPy array or a torch tensor, not {type(tensor).__name__}"
        )
    try:
        if hasattr(tensor, "detach"):
            tensor = tensor.detach().contiguous()
            tensor = tensor.cpu() if jax.default_backend() == "cpu" else tensor
        return jax.dlpack.from_dlpack(tensor)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be read through DLPack: {first_line(error)}") from None
