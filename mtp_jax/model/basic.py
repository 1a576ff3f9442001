"""The weight matrix and the norm that every layer is made of."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float32

from mtp_jax.model.passes import Pass
from mtp_jax.ops.dense import rounded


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


class Norm(nnx.Module):
    """RMS norm with a gain of 1 + weight."""

    def __init__(self, width: int, eps: float) -> None:
        self.weight, self.eps = nnx.Param(jnp.zeros(width, jnp.float32)), eps

    def __call__(self, x: Float32[Array, "*rows n"], run: Pass) -> Float32[Array, "*rows n"]:
        unit = x * lax.rsqrt(rounded(run.total(x * x) / x.shape[-1]) + self.eps)
        return unit * (1 + self.weight[...])


class Gain(nnx.Module):
    """The weight of a DeltaNet's gated norm, the one norm to which no 1 is added."""

    def __init__(self, width: int) -> None:
        self.weight = nnx.Param(jnp.ones(width, jnp.float32))


class Table(nnx.Module):
    """A bare array under the name `weight`: an embedding, or a convolution's taps."""

    def __init__(self, rngs: nnx.Rngs, *shape: int) -> None:
        self.weight = random_matrix(rngs, *shape)
