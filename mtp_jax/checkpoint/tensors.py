"""A published tensor, wherever it is kept."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtp_jax.errors import InputError

PLAIN_TENSORS = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32}
FP8_TENSOR = "F8_E4M3"
DTYPES: dict[str, Any] = {
    **PLAIN_TENSORS,
    FP8_TENSOR: jnp.float8_e4m3fn,
    # These are only ever carried along, as in a vision tower.
    **{"F64": np.float64, "BOOL": np.bool_, "F8_E5M2": jnp.float8_e5m2},
    **{f"{x}{8 * size}": np.dtype(f"{x.lower()}{size}") for x in "IU" for size in (1, 2, 4, 8)},
}


@dataclass(frozen=True)
class Tensor(ABC):
    """`dtype` is as safetensors spells it."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * np.dtype(DTYPES[self.dtype]).itemsize

    @abstractmethod
    def whole(self) -> np.ndarray: ...

    def slices(self) -> Iterator[tuple[int, np.ndarray]]:
        """Runs of the leading axis, each with the index of its first row."""
        yield 0, self.whole()


@dataclass(frozen=True)
class ArrayTensor(Tensor):
    array: Any

    def whole(self) -> np.ndarray:
        return np.asarray(self.array)


def array_tensor(name: str, array: Any) -> Tensor:
    if not isinstance(array, jax.Array | np.ndarray):
        raise InputError(f"{name} must be a JAX or NumPy array, not {type(array).__name__}")
    if isinstance(array, jax.Array) and array.is_deleted():
        raise InputError(f"{name} has been deleted, or donated to a program")
    kind = next((x for x, dtype in DTYPES.items() if array.dtype == dtype), str(array.dtype))
    return ArrayTensor(tuple(array.shape), kind, array)
