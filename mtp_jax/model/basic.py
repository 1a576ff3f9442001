"""The linear layer, the norms and the bare weight that the other modules are made of."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float32

from mtp_jax.model.context import ForwardContext
from mtp_jax.ops.residual import Residual
from mtp_jax.quant import Matrix


def random_matrix(rngs: nnx.Rngs, *shape: int) -> nnx.Param:
    """Draw initial weights with variance 1 / (3 x inputs). The inputs are the last axis."""
    if not rngs:  # Only shapes are wanted, and tracing every draw takes seconds for a large model.
        return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))
    bound = shape[-1] ** -0.5
    return nnx.Param(jax.random.uniform(rngs(), shape, jnp.float32, -bound, bound))


class Linear(nnx.Module):
    """A linear layer with no bias. Its matrix is stored as [outputs, inputs]."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.weight = random_matrix(rngs, outputs, inputs)

    @property
    def matrix(self) -> Matrix:
        return self.weight.get_value()

    def as_residual(self, x: Float32[Array, "T n"], ctx: ForwardContext) -> Residual:
        """Apply it as a matmul whose result joins the residual stream, or starts it."""
        with jax.named_scope("output"):
            return ctx.backend.output_linear(x, self.matrix)


class RmsNorm(nnx.Module):
    """RMS norm with a gain of 1 + weight. The loader takes 1 from a gain that is stored whole."""

    def __init__(self, width: int, eps: float) -> None:
        self.weight = nnx.Param(jnp.zeros(width, jnp.float32))
        self.eps = eps

    def __call__(self, stream: Residual, ctx: ForwardContext) -> Float32[Array, "T H"]:
        _, normed = ctx.backend.norm(stream, self.weight.get_value(), self.eps, for_matmuls=False)
        return normed

    def pre_norm(
        self, stream: Residual, ctx: ForwardContext
    ) -> tuple[Float32[Array, "T H"], Float32[Array, "T H"]]:
        """Return the residual stream as an array, and its norm for a mixer or an MLP to read."""
        return ctx.backend.norm(stream, self.weight.get_value(), self.eps, for_matmuls=True)


class GatedNormWeight(nnx.Module):
    """The gain of a DeltaNet's gated norm. Unlike in the other norms, no 1 is added to it."""

    def __init__(self, width: int) -> None:
        self.weight = nnx.Param(jnp.ones(width, jnp.float32))


class BareWeight(nnx.Module):
    """An array under the name `weight`: an embedding, the LM head, or a convolution's taps."""

    def __init__(self, rngs: nnx.Rngs, *shape: int) -> None:
        self.weight = random_matrix(rngs, *shape)
