"""The list of weight formats, and how a checkpoint's tensors or its config select among them."""

from collections.abc import Callable, Mapping
from typing import Any

from mtp_jax.errors import InputError
from mtp_jax.quant.base import QuantizedFormat, Tensors, WeightFormat
from mtp_jax.quant.dense import BFLOAT16, FLOAT32
from mtp_jax.quant.fp8 import Fp8Format

QUANTIZED_FORMATS: list[QuantizedFormat] = [Fp8Format()]
"""A new format is added here. One with a parameter, such as a group size, is listed per value."""


def format_named(name: str) -> WeightFormat:
    by_name = {each.name: each for each in (BFLOAT16, FLOAT32, *QUANTIZED_FORMATS)}
    return by_name[name]


def stored_format(name: str, tensors: Tensors) -> WeightFormat:
    """The format in which a checkpoint stores the matrix `name`, going by its tensors alone.

    A tensor that no quantised format recognises is taken to be unquantised, and the loader then
    refuses it unless its dtype is a float.
    """
    for candidate in QUANTIZED_FORMATS:
        if candidate.stores(name, tensors):
            return candidate
    return BFLOAT16 if name in tensors and tensors[name].dtype == "BF16" else FLOAT32


def is_stored(name: str, tensors: Tensors) -> bool:
    """Whether a checkpoint has the matrix `name` in any format."""
    return stored_format(name, tensors).stores(name, tensors)


def declared_formats(settings: Mapping[str, Any]) -> dict[QuantizedFormat, Callable[[str], bool]]:
    """The formats that a `quantization_config` declares, each with a test of a module's name."""
    if not settings:
        return {}
    declared = {}
    for candidate in QUANTIZED_FORMATS:
        applies_to = candidate.read_config(settings)
        if applies_to is not None:
            declared[candidate] = applies_to
    if not declared:
        supported = " or ".join(each.description for each in QUANTIZED_FORMATS)
        # The method comes first, and long lists of modules are cut short.
        shown = {"quant_method": None, **settings}
        found = ", ".join(f"{key}={value!r:.40}" for key, value in shown.items())
        raise InputError(
            f"only checkpoints quantised to {supported} are supported, "
            f"but quantization_config has {found:.300}"
        )
    return declared
