"""What the engine under test computes in, and what a checkpoint asks engines to compute in."""

from pathlib import Path
from typing import NamedTuple

from mtp_jax.checkpoint.folder import read_json
from mtp_jax.checkpoint.formats import expected_formats
from mtp_jax.config import ModelConfig
from mtp_jax.quant.base import QuantizedFormat
from mtp_jax.quant.declarations import MODELOPT_SETTINGS, activation_bits
from mtp_jax.quant.fp8 import Fp8Format
from mtp_jax.quant.ggml import GgmlFormat
from mtp_jax.utils.json_fields import optional_object

# For each precision, the mantissa bits of what an engine stores and of what its matmuls read.
# Float32 is given three fewer than it has, to stand for sums that are taken in another order.
PRECISIONS = {
    "bfloat16": (7, 7),
    "float16": (10, 10),
    "float32": (20, 20),
    "fp8": (7, 3),
    # In these two, the inputs of a quantised matrix are also quantised in blocks.
    "int8": (10, 7),  # As in llama.cpp.
    "fp4": (7, 7),  # As NVFP4.
}
BLOCK_CACHES = {"q8_0": 127, "q4_0": 8}
"""llama.cpp's types of KV cache, each with its largest integer."""
_KV_CACHE_KEYS = "kv_cache_scheme", "kv_cache_quant_algo"  # compressed-tensors' and ModelOpt's.


class Precision(NamedTuple):
    dtype: str  # One of `PRECISIONS`.
    cache: str = "auto"  # That of the KV cache: "fp8", one of `BLOCK_CACHES`, or as it stores.
    coarse_weights: bool = False

    def __str__(self) -> str:
        caches = {"auto": "", "fp8": " (with an FP8 KV cache)"}
        return self.dtype + caches.get(self.cache, f" (with a {self.cache} KV cache)")

    @property
    def stored_error(self) -> float:
        """The largest relative error of a stored value."""
        return 2.0 ** -(1 + PRECISIONS[self.dtype][0])


class Declared(NamedTuple):
    precision: Precision
    quantises_activations: bool  # Whether engines may quantise them, which some do not.
    has_quantised_weights: bool

    @staticmethod
    def of(config: ModelConfig, folder: Path) -> "Declared":
        beside = optional_object(
            read_json(folder / MODELOPT_SETTINGS, optional=True), "quantization"
        )
        both = optional_object(config.quantization, "quantization") or config.quantization, beside
        formats = {type(one) for one in expected_formats(config, "bfloat16").values()}
        bits = set().union(*map(activation_bits, both))
        applies = {
            "fp4": 4 in bits,
            "fp8": Fp8Format in formats or str(beside.get("quant_algo")).startswith("FP8"),
            "int8": GgmlFormat in formats,
        }
        dtype = next((name for name in applies if applies[name]), "bfloat16")
        fp8_cache = any(settings.get(key) for settings in both for key in _KV_CACHE_KEYS)
        is_quantised = any(issubclass(kind, QuantizedFormat) for kind in formats)
        return Declared(Precision(dtype, "fp8" if fp8_cache else "auto"), bool(bits), is_quantised)
