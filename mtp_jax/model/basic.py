"""The weight matrix and the norm that every layer is made of."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float32

from mtp_jax.model.context import Pass
from mtp_jax.ops.residual import Residual
from mtp_jax.ops.storage import Matrix


def random_matrix(rngs: nnx.Rngs, *shape: int) -> nnx.Param:
    """A starting point for training: variance 1 / (3 x inputs), with the inputs last."""
    if not rngs:  # A skeleton. Tracing every draw would take seconds for a large model.
        return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))
    bound = shape[-1] ** -0.5
    return nnx.Param(jax.random.uniform(rngs(), shape, jnp.float32, -bound, bound))


class Linear(nnx.Module):
    """A matrix stored as [outputs, inputs], with no bias."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.weight = random_matrix(rngs, outputs, inputs)

    def __call__(self, x: Float32[Array, "T n"], run: Pass) -> Float32[Array, "T m"]:
        return run.linear(x, self.weight.get_value())

    def for_stream(
        self, x: Float32[Array, "T n"], run: Pass, gate: Float32[Array, "T 1"] | None = None
    ) -> Residual:
        with jax.named_scope("output"):
            return run.output(x, self.weight.get_value(), gate)


def matrices(*linears: Linear) -> list[Matrix]:
    return [linear.weight.get_value() for linear in linears]


class Norm(nnx.Module):
    """RMS norm with a gain of 1 + weight."""

    def __init__(self, width: int, eps: float) -> None:
        self.weight = nnx.Param(jnp.zeros(width, jnp.float32))
        self.eps = eps

    def __call__(self, stream: Residual, run: Pass) -> Float32[Array, "T H"]:
        return run.norm(stream, self.weight[...], self.eps, for_matmuls=False)[1]

    def branch(
        self, stream: Residual, run: Pass
    ) -> tuple[Float32[Array, "T H"], Float32[Array, "T H"]]:
        """The stream itself, and what a mixer or an MLP reads of it."""
        return run.norm(stream, self.weight[...], self.eps, for_matmuls=True)


class Gain(nnx.Module):
    """The weight of a DeltaNet's gated norm, the one norm to which no 1 is added."""

    def __init__(self, width: int) -> None:
        self.weight = nnx.Param(jnp.ones(width, jnp.float32))


class Table(nnx.Module):
    """A bare array under the name `weight`: an embedding, or a convolution's taps."""

    def __init__(self, rngs: nnx.Rngs, *shape: int) -> None:
        self.weight = random_matrix(rngs, *shape)
