"""The weight formats that the matmul kernels can read, and how a weight is passed to them.

This module does not import Pallas, so any installation can ask whether a model is supported.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mtp_jax.quant import Matrix, QuantizedWeight, fp8
from mtp_jax.quant.grouped import E2M1, GroupedWeight
from mtp_jax.quant.layered import Layered, LayerIndex
from mtp_jax.quant.panels import Halves, PanelWeight
from mtp_jax.quant.storage import unpack

_MULTIPLE = 64


class KernelWeight(NamedTuple):
    """A weight in its stack, as a kernel takes it. Inside the kernel the arrays are references.

    The stack's layers and any experts share one axis, in which a layer's experts are adjacent.
    """

    layer: LayerIndex
    values: Any  # [matrices, m, n], of floats or int8, or uint8 of two 4-bit codes.
    scales: Any = None  # [matrices, down, across], if the weight is quantised.
    zeros: Any = None  # Those of a `GroupedWeight`.
    factors: Any = None  # Those of a `GroupedWeight`. Its codes are E2M1 if it has any.

    @property
    def inputs_per_value(self) -> int:
        return 2 if self.values.dtype == jnp.uint8 else 1

    @property
    def inputs(self) -> int:
        return self.values.shape[-1] * self.inputs_per_value

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        _, down, across = self.scales.shape
        return self.values.shape[1] // down, self.inputs // across

    @property
    def step(self) -> int:
        """The number of inputs in one step of the pipeline. In FP8 they must share a scale."""
        is_fp8 = self.values.dtype == jnp.float8_e4m3fn
        return 64 if (self.block[1] if is_fp8 else self.inputs) % 128 else 128


def kernel_weight(weight: Matrix) -> KernelWeight:
    """View a weight's whole stack in the types in which a kernel must receive it."""
    layered = Layered.of(weight)
    stack = jax.tree.map(lambda array: array.reshape(-1, *array.shape[-2:]), layered.stack)
    if isinstance(stack, fp8.Fp8Weight):
        return KernelWeight(layered.index, fp8.as_floats(stack.values), stack.scales)
    if isinstance(stack, GroupedWeight):
        return KernelWeight(layered.index, stack.codes, stack.scales, stack.zeros, stack.factors)
    if isinstance(stack, QuantizedWeight):
        raise NotImplementedError(f"there is no Pallas kernel for {type(stack).__name__}")
    return KernelWeight(layered.index, unpack(stack))


def tile_share(weights: Any) -> float:
    """How much of a large tile fits in the registers beside the scales of a pytree's weights."""

    def share(weight: Any) -> float:
        if isinstance(weight, GroupedWeight):
            return 1 / 2 if weight.code != E2M1 and weight.group < 128 else 2 / 3
        return 2 / 3 if isinstance(weight, fp8.Fp8Weight) and weight.block[0] == 1 else 1

    return min(map(share, jax.tree.leaves(weights, lambda x: isinstance(x, QuantizedWeight))))


def smallest_step(weights: Any) -> int:
    """The fewest inputs in a pipeline's step, for any of the matrices in a pytree."""
    leaves = jax.tree.leaves(weights, lambda x: isinstance(x, QuantizedWeight | Layered))
    matrices = [weight for weight in leaves if len(weight.shape) > 1]
    return min(jax.eval_shape(kernel_weight, matrix).step for matrix in matrices)


def unsupported_reason(path: str, weight: Any) -> str | None:
    """What the kernels need that the weight at `path` lacks. Only its type and shapes are read."""
    *stack, rows, inputs = weight.shape
    # The experts' kernels cannot pad a matrix whose rows have their own scales.
    sizes = [inputs, rows] if stack and isinstance(weight, QuantizedWeight) else [inputs]
    multiple = _MULTIPLE
    if isinstance(weight, fp8.Fp8Weight):
        sizes += [size for size in weight.block if size > 1]
    elif isinstance(weight, GroupedWeight):
        multiple = 2 * _MULTIPLE  # A step is one run of codes.
        if weight.group % multiple and weight.group not in (16, 32, 64):
            return f"groups of 16, 32, 64 or a multiple of 128, but {path} has {weight.group}"
    elif isinstance(weight, QuantizedWeight):
        kind = (
            "from a GGUF file"
            if isinstance(weight, PanelWeight | Halves)
            else type(weight).__name__
        )
        return f"weights that are unquantised, FP8, int4, int8 or NVFP4, but {path} is {kind}"
    if any(size % multiple for size in sizes):
        return f"widths that are multiples of {multiple}, but a device has {weight.shape} of {path}"
    return None
