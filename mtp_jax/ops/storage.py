"""Aliases of names in `mtp_jax.quant`."""

from mtp_jax.quant import Matrix, dequantize
from mtp_jax.quant import select_experts as pick
from mtp_jax.quant.storage import pack, size_in_bytes, stored_dtype, unpack

__all__ = ["Matrix", "dequantize", "pack", "pick", "size_in_bytes", "stored_dtype", "unpack"]
