"""NVFP4: 4-bit floats, with an E4M3 scale for each 16 inputs and a float32 one for the matrix."""

from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float32

from mtp_jax.quant.base import FLOAT_TENSORS, Shape, Tensors, TensorSpec
from mtp_jax.quant.fp8 import LARGEST_E4M3, finite_e4m3
from mtp_jax.quant.grouped import E2M1, E2M1_VALUES, GroupedFormat, packed


@dataclass(frozen=True, kw_only=True)
class Nvfp4Format(GroupedFormat):
    """compressed-tensors divides by the matrix's scale, and ModelOpt multiplies by it."""

    code: str = E2M1
    label = "NVFP4"
    group: int = 16
    scale_dtype: str = "float8_e4m3fn"
    modelopt: bool = False

    @property
    def name(self) -> str:
        return f"NVFP4 ({'ModelOpt' if self.modelopt else 'CompressedTensors'})"

    def _names(self, name: str) -> tuple[str, str, str]:
        """Those of the codes, of the groups' scales and of the matrix's scale."""
        if self.modelopt:
            return name, f"{name}_scale", f"{name}_scale_2"
        return f"{name}_packed", f"{name}_scale", f"{name}_global_scale"

    def tensor_specs(self, name: str, shape: Shape) -> dict[str, TensorSpec]:
        *rows, inputs = shape
        specs = (
            TensorSpec((*rows, inputs // 2), ("U8",)),
            TensorSpec((*rows, self.groups(inputs)), ("F8_E4M3",)),
            TensorSpec((), tuple(FLOAT_TENSORS)),
        )
        return dict(zip(self._names(name), specs, strict=True))

    def read(self, name: str, tensors: Tensors) -> Iterator[tuple[str, int, np.ndarray]]:
        codes, scales, whole = self._names(name)
        for start, values in tensors[codes].slices():
            yield "codes", start, values
        yield "scales", 0, finite_e4m3(scales, tensors[scales].whole())
        scale = tensors[whole].whole().astype(np.float32).reshape(())
        shape = (*tensors[codes].shape[:-1], 1)
        yield "factors", 0, np.full(shape, scale if self.modelopt else 1 / scale)

    def encode(
        self, name: str, values: Float32[np.ndarray, "..."], existing: Tensors
    ) -> dict[str, np.ndarray]:
        groups = values.reshape(*values.shape[:-1], -1, self.group)
        wanted = np.abs(groups).max(-1) / E2M1_VALUES.max()
        factor = np.float32(max(wanted.max() / LARGEST_E4M3, 1e-30))
        scales = (wanted / factor).clip(2**-9, LARGEST_E4M3).astype(jnp.float8_e4m3fn)
        scaled = (groups / (scales.astype(np.float32)[..., None] * factor)).reshape(values.shape)
        midpoints = (E2M1_VALUES[:7] + E2M1_VALUES[1:8]) / 2
        codes = (np.searchsorted(midpoints, np.abs(scaled)) + 8 * (scaled < 0)).astype(np.uint8)
        whole = np.array(factor if self.modelopt else [1 / factor], np.float32)
        return dict(zip(self._names(name), (packed(codes), scales, whole), strict=True))


def stored_nvfp4(name: str, inputs: int, tensors: Tensors) -> Nvfp4Format | None:
    if f"{name}_scale_2" in tensors:
        return Nvfp4Format(modelopt=True)
    codes = tensors.get(f"{name}_packed")
    return Nvfp4Format() if codes and codes.dtype == "U8" else None
