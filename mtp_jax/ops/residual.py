"""The residual stream as a sum that is not formed until a norm reads it, which saves a launch."""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.ops.dense import rounded, total


class Parts(struct.PyTreeNode):
    """The sum of `values`, times the sigmoid of `gate` if there is one."""

    values: Float32[Array, "parts T H"]
    gate: Float32[Array, "T 1"] | None = None

    def formed(self) -> Float32[Array, "T H"]:
        whole = reduce(jnp.add, self.values)
        return whole if self.gate is None else rounded(jax.nn.sigmoid(self.gate) * whole)


class Picks(struct.PyTreeNode):
    """For each token a weighted sum of some `rows`, in order. A negative place adds nothing."""

    rows: Float32[Array, "n H"]
    places: Int32[Array, "T R"]
    shares: Float32[Array, "T R"]

    def formed(self) -> Float32[Array, "T H"]:
        weighted = rounded(self.rows[self.places.T] * self.shares.T[..., None])
        return reduce(jnp.add, jnp.where(self.places.T[..., None] >= 0, weighted, 0))


class Sum(struct.PyTreeNode):
    """Its terms are added from first to last."""

    terms: tuple[Parts | Picks, ...]

    @staticmethod
    def of(x: "Stream") -> "Sum":
        return x if isinstance(x, Sum) else Sum((Parts(x[None]),))

    def __add__(self, other: "Stream") -> "Sum":
        return Sum(self.terms + Sum.of(other).terms)

    def __radd__(self, other: Float32[Array, "T H"]) -> "Sum":
        return Sum.of(other) + self

    def formed(self) -> Float32[Array, "T H"]:
        return reduce(jnp.add, (term.formed() for term in self.terms))


Stream = Float32[Array, "T H"] | Sum
"""The residual stream, or what is added to it. Only decoding makes a `Sum` of it."""


def formed(x: Stream) -> Float32[Array, "T H"]:
    return x.formed() if isinstance(x, Sum) else x


def rms_norm(
    x: Float32[Array, "*rows n"],
    weight: Float32[Array, " n"],
    eps: float,
    total: Callable[[Array], Array],
) -> Float32[Array, "*rows n"]:
    return x * lax.rsqrt(rounded(total(x * x) / x.shape[-1]) + eps) * (1 + weight)


def add_norm(
    stream: Sum, weight: Float32[Array, " H"], eps: float, narrow: bool
) -> tuple[Float32[Array, "T H"], Float32[Array, "T H"]]:
    """The sum, and its norm. If `narrow`, a form may round the norm to bfloat16."""
    x = stream.formed()
    return x, rms_norm(x, weight, eps, total)
