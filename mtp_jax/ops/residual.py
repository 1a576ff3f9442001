"""The residual stream as a sum that is not formed until a norm reads it, which saves a launch."""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.ops.dense import no_fma, tree_sum


class SplitK(struct.PyTreeNode):
    """The sum of `values`, times the sigmoid of `gate` if there is one."""

    values: Float32[Array, "parts T H"]
    gate: Float32[Array, "T 1"] | None = None

    def materialize(self) -> Float32[Array, "T H"]:
        whole = reduce(jnp.add, self.values)
        return whole if self.gate is None else no_fma(jax.nn.sigmoid(self.gate) * whole)


class ExpertOutputs(struct.PyTreeNode):
    """For each token a weighted sum of some `rows`, in order. A negative place adds nothing."""

    rows: Float32[Array, "n H"]
    places: Int32[Array, "T R"]
    routing_weights: Float32[Array, "T R"]

    def materialize(self) -> Float32[Array, "T H"]:
        weighted = no_fma(self.rows[self.places.T] * self.routing_weights.T[..., None])
        return reduce(jnp.add, jnp.where(self.places.T[..., None] >= 0, weighted, 0))


class LazyResidual(struct.PyTreeNode):
    """Its terms are added from first to last."""

    terms: tuple[SplitK | ExpertOutputs, ...]

    @staticmethod
    def of(x: "Residual") -> "LazyResidual":
        return x if isinstance(x, LazyResidual) else LazyResidual((SplitK(x[None]),))

    def __add__(self, other: "Residual") -> "LazyResidual":
        return LazyResidual(self.terms + LazyResidual.of(other).terms)

    def __radd__(self, other: Float32[Array, "T H"]) -> "LazyResidual":
        return LazyResidual.of(other) + self

    def materialize(self) -> Float32[Array, "T H"]:
        return reduce(jnp.add, (term.materialize() for term in self.terms))


Residual = Float32[Array, "T H"] | LazyResidual
"""The residual stream, or what is added to it. Only decoding makes a `LazyResidual` of it."""


def materialize(x: Residual) -> Float32[Array, "T H"]:
    return x.materialize() if isinstance(x, LazyResidual) else x


def rms_norm(
    x: Float32[Array, "*rows n"],
    weight: Float32[Array, " n"],
    eps: float,
    tree_sum: Callable[[Array], Array],
) -> Float32[Array, "*rows n"]:
    return x * lax.rsqrt(no_fma(tree_sum(x * x) / x.shape[-1]) + eps) * (1 + weight)


def add_norm(
    stream: LazyResidual, weight: Float32[Array, " H"], eps: float, narrow: bool
) -> tuple[Float32[Array, "T H"], Float32[Array, "T H"]]:
    """The sum, and its norm. If `narrow`, a form may round the norm to bfloat16."""
    x = stream.materialize()
    return x, rms_norm(x, weight, eps, tree_sum)
