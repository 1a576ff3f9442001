"""Matmuls with a `Trainable` weight."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float32, Shaped

from mtp_jax.ops import Numerics
from mtp_jax.ops.native import backend as native
from mtp_jax.quant.storage import pack, stored_dtype, unpack
from mtp_jax.quant.trainable import LowRank, Trainable

_BITS = stored_dtype(jnp.bfloat16)


@dataclass(frozen=True)
class Matmuls:
    """How a backward pass multiplies."""

    exact: bool  # Otherwise the inputs are rounded to bfloat16.
    native: bool = False  # Whether the C++ kernels may be used.

    def __call__(self, x: Shaped[Array, "T n"], y: Shaped[Array, "m n"]) -> Float32[Array, "T m"]:
        """`x @ y.T`. Either may be bfloat16, held as floats or as bits."""
        if self.exact:
            x, y = (unpack(one).astype(jnp.float32) for one in (x, y))
            return jnp.einsum("tn,mn->tm", x, y, precision="highest")
        y = pack(y, _BITS) if y.dtype != _BITS else y
        if self.native and native.has_kernel(y):
            return native.linear(unpack(x).astype(jnp.float32), y, Numerics(exact=False))
        x = unpack(x).astype(jnp.bfloat16)
        return jnp.einsum("tn,mn->tm", x, unpack(y), preferred_element_type=jnp.float32)

    def transposed(self, x: Shaped[Array, "m n"], *, is_left: bool = False) -> Shaped[Array, "n m"]:
        """`x.T`, to be the right operand of a product unless it `is_left`."""
        return native.transposed(x, rounded=not (is_left or self.exact)) if self.native else x.T

    def gradients(
        self, x: Float32[Array, "T n"], weight: Trainable, cotangent: Float32[Array, "T m"]
    ) -> tuple[Float32[Array, "T n"], Any]:
        """Those of `x` and of the weight's source, given that of `x @ weight.T`."""
        source, turn = weight.source, self.transposed
        if isinstance(source, LowRank):
            of_b = self(self(source.a, x), turn(cotangent)).T
            source = LowRank(self(self(source.b.T, cotangent), turn(x)), of_b)
        elif source is not None:
            source = self(turn(cotangent, is_left=True), turn(x))
        return self(cotangent, turn(weight.value)), source


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def linear(matmuls: Matmuls, x: Float32[Array, "T n"], weight: Trainable) -> Float32[Array, "T m"]:
    """`x @ weight.T`."""
    return matmuls(x, weight.value)


def _forward(matmuls: Matmuls, x: Array, weight: Trainable) -> tuple[Array, Any]:
    return matmuls(x, weight.value), (x, weight)


def _backward(matmuls: Matmuls, saved: Any, cotangent: Array) -> tuple[Array, Any]:
    x, weight = saved
    of_x, of_source = matmuls.gradients(x, weight, cotangent)
    return of_x, Trainable(None, of_source)  # type: ignore[arg-type]


linear.defvjp(_forward, _backward)
