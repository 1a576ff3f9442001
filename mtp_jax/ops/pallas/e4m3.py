"""Conversions between E4M3 and float32. Cards before sm_89 have no instructions for them."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Float32, UInt8

from mtp_jax.ops.pallas import architecture

_SHIFT = 20  # Float32 has so many more bits of mantissa.
_REBIAS = (127 - 7) << 3  # The difference between the exponents' biases, in E4M3's own bits.
_NAN = 0x7F
_SMALLEST_NORMAL = 8  # In bits. Below it, the bits count steps of 2^-9.
_SUBNORMAL_STEP = 2.0**-9


def as_float32(x: Float[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Widen floats of any type."""
    if x.dtype != jnp.float8_e4m3fn or architecture.target().converts_e4m3:
        return x.astype(jnp.float32)
    bits = lax.bitcast_convert_type(x, jnp.uint8).astype(jnp.int32)
    size = bits & 0x7F
    normal = lax.bitcast_convert_type((size + _REBIAS) << _SHIFT, jnp.float32)
    value = jnp.where(size < _SMALLEST_NORMAL, size.astype(jnp.float32) * _SUBNORMAL_STEP, normal)
    value = jnp.where(size == _NAN, jnp.nan, value)
    signed = lax.bitcast_convert_type(value, jnp.int32) | (bits >> 7 << 31)
    return lax.bitcast_convert_type(signed, jnp.float32)


def rounded_bits(x: Float32[Array, "*shape"]) -> UInt8[Array, "*shape"]:
    """Round to the nearest E4M3, with ties to even. `x` must be within its range, or NaN."""
    if architecture.target().converts_e4m3:
        return lax.bitcast_convert_type(x.astype(jnp.float8_e4m3fn), jnp.uint8)
    bits = lax.bitcast_convert_type(x, jnp.int32)
    size = bits & 0x7FFFFFFF
    is_odd = (size >> _SHIFT) & 1
    normal = ((size + is_odd + (1 << _SHIFT - 1) - 1) >> _SHIFT) - _REBIAS
    # Beside this number, float32's last bit is worth one step, so the addition does the rounding.
    shifted = jnp.abs(x) + _SUBNORMAL_STEP * 2**23
    subnormal = lax.bitcast_convert_type(shifted, jnp.int32) & 15
    code = jnp.where(jnp.abs(x) < _SMALLEST_NORMAL * _SUBNORMAL_STEP, subnormal, normal)
    code = jnp.where(jnp.abs(x) < jnp.inf, code, _NAN)
    return (code | ((bits >> 24) & 0x80)).astype(jnp.uint8)
