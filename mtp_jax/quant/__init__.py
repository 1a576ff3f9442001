"""Weight formats: how a matrix is stored in a checkpoint, and how a device holds it.

    base.py          the interface that a format implements
    registry.py      how a matrix's format is recognised from its tensors
    declarations.py  what a `quantization_config` says
    dense.py         unquantised weights
    fp8.py           FP8, with scales by block, by row or by matrix
    panels.py        the layout in which a CPU holds integer weights
    grouped.py       codes of 4 or 8 bits in groups, and the layout in which a GPU holds them
    integers.py      the integers of compressed-tensors, GPTQ and AWQ
    ggml.py          the block types of GGUF files
    nvfp4.py         NVFP4
    layered.py       one layer's weight in a stack of all layers'
    trainable.py     a rounded weight, and the parameters that get its gradient
    matrix.py        operations on a weight of any format
    storage.py       bfloat16 arrays held as integers, which the KV cache uses too

On a device, a bare array is always unquantised, and a quantised weight is always an instance of a
`QuantizedWeight` class. No quantised format is ever inferred from an array's dtype.
"""

from mtp_jax.quant.base import Matrix, QuantizedWeight, WeightFormat
from mtp_jax.quant.layered import Layered, LayerIndex, one_layer
from mtp_jax.quant.matrix import dequantize, select_experts

__all__ = [
    "LayerIndex",
    "Layered",
    "Matrix",
    "QuantizedWeight",
    "WeightFormat",
    "dequantize",
    "one_layer",
    "select_experts",
]
