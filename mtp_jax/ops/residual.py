"""The residual stream as a lazy sum, and the reference for adding it up and normalising it.

In the engine, a matmul leaves its partial sums unadded, and the experts leave their outputs
uncombined. The next norm adds them all to the stream in its own kernel, which saves launches.
"""

from collections.abc import Callable
from functools import reduce

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.ops.dense import no_fma, tree_sum
from mtp_jax.quant import Layered, one_layer

RowSum = Callable[[Array], Array]
"""Sums the last axis and keeps it. It is `tree_sum` wherever the result must be batch-invariant."""


class SplitK(struct.PyTreeNode):
    """A matmul's partial sums. Their total is multiplied by `scale`, if there is one."""

    values: Float32[Array, "splits T H"]
    scale: Float32[Array, "T 1"] | None = None

    def materialize(self) -> Float32[Array, "T H"]:
        total = reduce(jnp.add, self.values)
        return total if self.scale is None else no_fma(total * self.scale)


class ExpertOutputs(struct.PyTreeNode):
    """The experts' outputs before they are combined into a weighted sum for each token."""

    rows: Float32[Array, "n H"]
    places: Int32[Array, "T R"]  # The row of each choice, or -1 if it adds nothing.
    routing_weights: Float32[Array, "T R"]

    def materialize(self) -> Float32[Array, "T H"]:
        weighted = no_fma(self.rows[self.places.T] * self.routing_weights.T[..., None])
        return reduce(jnp.add, jnp.where(self.places.T[..., None] >= 0, weighted, 0))


class LazyResidual(struct.PyTreeNode):
    """A sum that has not been computed yet. Its terms will be added from first to last."""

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
"""The residual stream, or something to be added to it. Only the engine makes it lazy."""


def materialize(x: Residual) -> Float32[Array, "T H"]:
    return x.materialize() if isinstance(x, LazyResidual) else x


def rms_norm(
    x: Float32[Array, "*rows n"],
    weight: Float32[Array, " n"] | Layered,
    eps: float,
    row_sum: RowSum,
) -> Float32[Array, "*rows n"]:
    """The model's zero-centred RMS norm, which scales by `1 + weight`."""
    gain = 1 + one_layer(weight)
    return x * lax.rsqrt(no_fma(row_sum(x * x) / x.shape[-1]) + eps) * gain


def add_norm(
    stream: LazyResidual, weight: Float32[Array, " H"] | Layered, eps: float, narrow: bool
) -> tuple[Float32[Array, "T H"], Float32[Array, "T H"]]:
    """Return the sum and its norm. If `narrow`, a backend may round the norm to bfloat16."""
    x = stream.materialize()
    return x, rms_norm(x, weight, eps, tree_sum)
