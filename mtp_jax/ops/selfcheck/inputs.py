"""Random weights and state for the test cases.

A stack has three layers. The middle one holds the values and the others hold NaN, so a kernel that
reads the wrong layer fails. The arrays are NumPy's while the pytrees are annotated with JAX's, so
the results here are untyped.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mtp_jax.ops import Numerics
from mtp_jax.ops.attention import from_cache
from mtp_jax.ops.delta_gates import DeltaGates, Projections
from mtp_jax.ops.delta_rule import DeltaLog, DeltaTail
from mtp_jax.quant.base import WeightFormat
from mtp_jax.quant.layered import Layered, LayerIndex
from mtp_jax.quant.registry import format_named
from mtp_jax.quant.storage import stored_dtype

Kind = WeightFormat | str
"""A weight format, or the name of one."""
DeltaShape = tuple[int, int, int, int]
"""Key heads, value heads, key width and value width."""

EPS = 1e-6
LAYER = 1
OTHER_LAYERS = slice(0, None, 2)
_LAYERS = 3
_PERIOD = 1_000_003  # A prime. A longer array repeats this many draws, which is quicker.


def noise(shape: tuple[int, ...], dtype: DTypeLike = np.float32, spread: float = 1) -> Any:
    """Normally distributed values, seeded by their shape."""
    count = min(math.prod(shape), _PERIOD)
    draws = np.random.default_rng(shape).normal(0, spread, count).astype(dtype)
    return np.resize(draws, shape)


def matrix(shape: tuple[int, ...], kind: Kind) -> Any:
    """A random weight."""
    return (format_named(kind) if isinstance(kind, str) else kind).example(shape, noise)


def layer_index() -> LayerIndex:
    place: Any = np.array([LAYER], np.int32)
    return LayerIndex(place)


def layered(weight: Any) -> Layered:
    return Layered(stacked(weight, axis=0), layer_index())


def stacked(layer: Any, axis: int = 1) -> Any:
    """Put each array of one layer in a stack of its own. State has the layer on axis 1."""

    def stack(array: np.ndarray) -> np.ndarray:
        dtype = stored_dtype(array.dtype)
        layers = np.empty((*array.shape[:axis], _LAYERS, *array.shape[axis:]), dtype)
        layers.view(np.uint8).fill(0xFF)  # This is NaN in float32, bfloat16 and FP8.
        np.moveaxis(layers, axis, 0)[LAYER] = array.view(dtype)
        return layers

    return jax.tree.map(stack, layer)


def as_floats(stored: np.ndarray) -> np.ndarray:
    """The values that a part of a KV pool holds."""
    return np.asarray(from_cache(stored), np.float32)


def written_and_spared(state: np.ndarray) -> list[np.ndarray]:
    """Some rows of stacked state: the values of `LAYER`, and whether the others are still NaN."""
    return [state[:, LAYER], np.isnan(state[:, OTHER_LAYERS]).all(keepdims=True).astype(int)]


def delta_gates(shape: DeltaShape, taps: int, numerics: Numerics) -> DeltaGates:
    _, heads, key_dim, value_dim = shape
    conv = noise((_channels(shape), 1, taps), np.float32 if numerics.exact else jnp.bfloat16)
    log_rate, dt_bias = noise((2, heads)) - 1
    return DeltaGates(layered(conv), layered(log_rate), layered(dt_bias), key_dim, value_dim)


def delta_projections(rows: int, tokens: int, shape: DeltaShape) -> Projections:
    _, heads, _, _ = shape
    qkv = noise((rows, tokens, _channels(shape)), spread=0.9)
    a, b = noise((2, rows, tokens, heads))
    return Projections(qkv, a, b)


def delta_tail(rows: int, tokens: int, entries: int, shape: DeltaShape) -> Any:
    """One layer's `DeltaTail`, with no axis for the layer."""
    key_heads, heads, key_dim, value_dim = shape
    log = DeltaLog(
        decay=np.exp(-np.abs(noise((rows, entries, heads), spread=0.1))),
        key=noise((rows, entries, key_heads, key_dim), spread=key_dim**-0.5),
        update=noise((rows, entries, heads, value_dim)),
    )
    return DeltaTail(noise((rows, tokens, _channels(shape))), log)


def unwritten_windows(rows: int, window: int, shape: DeltaShape) -> DeltaTail:
    return stacked(jax.tree.map(lambda x: x * np.nan, delta_tail(rows, window, window, shape)))


def _channels(shape: DeltaShape) -> int:
    key_heads, heads, key_dim, value_dim = shape
    return 2 * key_heads * key_dim + heads * value_dim
