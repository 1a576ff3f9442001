"""How a matrix's format is recognised from a checkpoint's tensors."""

from mtp_jax.quant.base import QuantizedFormat, Tensors, WeightFormat, beside
from mtp_jax.quant.dense import BFLOAT16, FLOAT32
from mtp_jax.quant.fp8 import Fp8Format, stored_fp8
from mtp_jax.quant.ggml import format_labelled, stored_ggml
from mtp_jax.quant.integers import CompressedTensors, stored_integers
from mtp_jax.quant.nvfp4 import Nvfp4Format, stored_nvfp4

TYPICAL_FORMATS: list[QuantizedFormat] = [
    Fp8Format(),
    CompressedTensors(group=128, scale_dtype="bfloat16"),
    Nvfp4Format(),
]
"""One format of each label, with the most precise first."""

# A new format is added here. Each returns its format if the matrix's tensors say so.
_RECOGNISERS = stored_ggml, stored_nvfp4, stored_integers, stored_fp8
# These tensors are for an engine that quantises its activations or its KV cache.
_UNUSED_SCALES = (
    *(".input_scale", ".input_global_scale", ".input_zero_point"),
    *(".q_scale", ".k_scale", ".v_scale", ".k_zero_point", ".v_zero_point"),
)


def format_named(name: str) -> WeightFormat:
    """An unquantised format by its dtype, or a typical one by its name or its label."""
    by_name = {each.name: each for each in (BFLOAT16, FLOAT32, *TYPICAL_FORMATS)}
    return format_labelled(name) or (by_name | {each.label: each for each in TYPICAL_FORMATS})[name]


def stored_format(name: str, inputs: int, tensors: Tensors) -> WeightFormat:
    """The format in which a checkpoint stores the matrix `name`, whose rows have so many `inputs`.

    A tensor that no quantised format recognises is taken to be unquantised, and the loader then
    refuses it unless its dtype is a float.
    """
    for recognise in _RECOGNISERS:
        if found := recognise(name, inputs, tensors):
            return found
    return BFLOAT16 if name in tensors and tensors[name].dtype == "BF16" else FLOAT32


def is_stored(name: str, tensors: Tensors) -> bool:
    """Whether a checkpoint has the matrix `name` in any format."""
    return any(one in tensors for one in (name, f"{name}_packed", beside(name, "qweight")))


def scales_activations(tensor: str) -> bool:
    return tensor.endswith(_UNUSED_SCALES)
