"""The precisions that an engine may compute in, and how to round as it would."""

from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.checkpoint.folder import read_json
from mtp_jax.checkpoint.formats import expected_formats
from mtp_jax.config import ModelConfig
from mtp_jax.model.layer_ops import Routing
from mtp_jax.ops.attention import saturated
from mtp_jax.quant.declarations import quantises_activations
from mtp_jax.quant.fp8 import Fp8Format
from mtp_jax.utils.json_fields import optional_object

# For each precision, the mantissa bits of what an engine stores and of what its matmuls read.
# Float32 is given three fewer than it has, to stand for sums that are taken in another order.
PRECISIONS = {"bfloat16": (7, 7), "float16": (10, 10), "float32": (20, 20), "fp8": (7, 3)}
MODELOPT_SETTINGS = "hf_quant_config.json"
"""ModelOpt writes this file, and may leave some of what it says out of the config."""
# An error of 11% in a matmul's inputs moves its result as far as that error in its weights would,
# which is what 4 bits give. Rounding the inputs needs no second copy of the weights.
_COARSE_BITS = 1
_GRIDS = 1.0, 1.37
_NEAR_TIE = 2.0  # In standard deviations of a token's router logits, for each unit of rounding.
_LEAST_TIE = 3e-5
_KV_CACHE_KEYS = "kv_cache_scheme", "kv_cache_quant_algo"  # compressed-tensors' and ModelOpt's.


class Precision(NamedTuple):
    """What an engine computes in."""

    dtype: str  # One of `PRECISIONS`.
    fp8_cache: bool = False
    coarse_weights: bool = False

    def __str__(self) -> str:
        return f"{self.dtype} (with an FP8 KV cache)" if self.fp8_cache else self.dtype

    @property
    def stored_error(self) -> float:
        """The largest relative error of a stored value."""
        return 2.0 ** -(1 + PRECISIONS[self.dtype][0])


class Declared(NamedTuple):
    """What a checkpoint asks engines to compute in."""

    precision: Precision
    quantises_activations: bool  # Whether engines may quantise them, which some do not.

    @staticmethod
    def of(config: ModelConfig, folder: Path) -> "Declared":
        beside = optional_object(
            read_json(folder / MODELOPT_SETTINGS, optional=True), "quantization"
        )
        both = config.quantization, beside
        formats = expected_formats(config, "bfloat16").values()
        is_fp8 = any(isinstance(one, Fp8Format) for one in formats)
        is_fp8 |= str(beside.get("quant_algo")).startswith("FP8")
        fp8_cache = any(settings.get(key) for settings in both for key in _KV_CACHE_KEYS)
        precision = Precision("fp8" if is_fp8 else "bfloat16", fp8_cache)
        return Declared(precision, any(map(quantises_activations, both)))


class Rounding(struct.PyTreeNode):
    """One way to round. Its fields are arrays, so all ways share one compiled program."""

    stored: Int32[Array, ""]  # Mantissa bits of stored values.
    read: Int32[Array, ""]  # Mantissa bits of a matmul's inputs.
    last: Int32[Array, ""]  # The same for the output matrix.
    grid: Float32[Array, ""]  # Values are scaled by this to be rounded, which varies the errors.
    tie: Float32[Array, ""]  # Experts whose router logits are closer than this are nearly tied.
    fp8_cache: Bool[Array, ""]

    def to(self, bits: Array, x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        """Round `x` to this many bits of mantissa."""
        dropped = 23 - bits
        code = lax.bitcast_convert_type(x * self.grid, jnp.int32) + (1 << (dropped - 1))
        return lax.bitcast_convert_type(code >> dropped << dropped, jnp.float32) / self.grid

    def as_stored(self, x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        return self.to(self.stored, x)

    def as_read(self, x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        return self.to(self.read, x)

    def as_cached(self, x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        """Round a key or a value. The scale of an FP8 cache is taken to be 1."""
        in_fp8 = saturated(x * self.grid).astype(jnp.float8_e4m3fn).astype(jnp.float32) / self.grid
        return jnp.where(self.fp8_cache, in_fp8, self.as_stored(x))

    def route(self, router_logits: Float32[Array, "T E"], count: int) -> Routing:
        """Choose the top-k experts, but give a nearly tied last place to a third expert.

        Giving it to the runner-up would change nothing where rounding has already swapped the two.
        """
        experts = router_logits.shape[1]
        best, chosen = lax.top_k(router_logits, min(count + 2, experts))
        if count < experts:
            tied = best[:, count - 1] - best[:, count] < self.tie * router_logits.std(1)
            last = jnp.where(tied, chosen[:, -1], chosen[:, count - 1])
            chosen = chosen.at[:, count - 1].set(last)
        return best[:, :count], chosen[:, :count]


def roundings(precision: Precision) -> list[Rounding]:
    """Two ways to round: plainly, and on another grid with every near-tie between experts upset."""
    stored, read = map(np.int32, PRECISIONS[precision.dtype])
    ties = 0.0, max(_NEAR_TIE * 2.0 ** -int(read), _LEAST_TIE)
    cache = np.bool_(precision.fp8_cache)
    read, last = [np.int32(_COARSE_BITS)] * 2 if precision.coarse_weights else (read, stored)
    return [
        Rounding(stored, read, last, np.float32(grid), np.float32(tie), cache)  # type: ignore[arg-type]
        for grid, tie in zip(_GRIDS, ties, strict=True)
    ]
