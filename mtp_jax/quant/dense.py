"""Unquantised weights, which a device holds as bare arrays of bfloat16 or float32."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float32

from mtp_jax.quant.base import (
    FLOAT_TENSORS,
    Noise,
    RowArrays,
    Shape,
    ShardIndices,
    Tensors,
    TensorSpec,
    WeightFormat,
    take,
)
from mtp_jax.quant.storage import stored_dtype


@dataclass(frozen=True)
class DenseFormat(WeightFormat):
    """A checkpoint's tensor may have any float dtype, and is converted to `dtype` as it is read."""

    dtype: str

    @property
    def name(self) -> str:
        return self.dtype

    def tensor_specs(self, name: str, shape: Shape) -> dict[str, TensorSpec]:
        return {name: TensorSpec(shape, tuple(FLOAT_TENSORS))}

    def row_arrays(self, shape: Shape) -> dict[str, jax.ShapeDtypeStruct]:
        return {"values": jax.ShapeDtypeStruct(shape, jnp.dtype(self.dtype))}

    def read(self, name: str, tensors: Tensors) -> Iterator[tuple[str, int, np.ndarray]]:
        for start, values in tensors[name].slices():
            yield "values", start, values

    def abstract(
        self, shape: Shape, *, row_run: int | None = None, experts: bool = False
    ) -> jax.ShapeDtypeStruct:
        dtype = jnp.dtype(self.dtype)
        return jax.ShapeDtypeStruct(shape, stored_dtype(dtype) if experts else dtype)

    def shard(self, arrays: RowArrays, indices: ShardIndices, like: Any) -> np.ndarray:
        return take(arrays["values"], indices).view(like.dtype)

    def decode(self, arrays: RowArrays) -> Float32[np.ndarray, "..."]:
        return arrays["values"].astype(np.float32, copy=False)

    def encode(
        self, name: str, values: Float32[np.ndarray, "..."], existing: Tensors
    ) -> dict[str, np.ndarray]:
        dtype = FLOAT_TENSORS[existing[name].dtype] if name in existing else jnp.dtype(self.dtype)
        return {name: values.astype(dtype)}

    def example(self, shape: Shape, noise: Noise) -> np.ndarray:
        return noise(shape, jnp.dtype(self.dtype), shape[-1] ** -0.5)


BFLOAT16 = DenseFormat("bfloat16")
FLOAT32 = DenseFormat("float32")
