"""The weight formats that the matmul kernels can read, and how a weight is passed to them.

This module does not import Pallas, so any installation can ask whether a model is supported.
"""

from typing import Any, NamedTuple

import jax

from mtp_jax.quant import Matrix, QuantizedWeight, fp8
from mtp_jax.quant.layered import Layered, LayerIndex
from mtp_jax.quant.storage import unpack

_MULTIPLE = 64


class KernelWeight(NamedTuple):
    """A weight in its stack, as a kernel takes it. Inside the kernel the arrays are references.

    The stack's layers and any experts share one axis, in which a layer's experts are adjacent.
    """

    values: Any  # [matrices, m, n], of float32, bfloat16 or E4M3.
    scales: Any  # [matrices, down, across] for FP8, and otherwise None.
    layer: LayerIndex

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        _, rows, columns = self.values.shape
        _, down, across = self.scales.shape
        return rows // down, columns // across

    @property
    def step(self) -> int:
        """The number of inputs in one step of the pipeline. They must share a scale."""
        width = self.values.shape[-1] if self.scales is None else self.block[1]
        return 64 if width % 128 else 128


def kernel_weight(weight: Matrix) -> KernelWeight:
    """View a weight's whole stack as floats, which is how a kernel must receive it."""
    layered = Layered.of(weight)
    stack = jax.tree.map(lambda array: array.reshape(-1, *array.shape[-2:]), layered.stack)
    if isinstance(stack, fp8.Fp8Weight):
        return KernelWeight(fp8.as_floats(stack.values), stack.scales, layered.index)
    if isinstance(stack, QuantizedWeight):
        raise NotImplementedError(f"there is no Pallas kernel for {type(stack).__name__}")
    return KernelWeight(unpack(stack), None, layered.index)


def unsupported_reason(path: str, weight: Any) -> str | None:
    """What the kernels need that the weight at `path` lacks. Only its type and shapes are read."""
    if isinstance(weight, fp8.Fp8Weight):
        sizes: tuple[int, ...] = weight.block
    elif isinstance(weight, QuantizedWeight):
        return f"weights that are unquantised or FP8, but {path} is {type(weight).__name__}"
    else:
        sizes = weight.shape[-1:]
    if any(size % _MULTIPLE for size in sizes):
        return (
            f"widths that are multiples of {_MULTIPLE}, but a device has {weight.shape} of {path}"
        )
    return None
