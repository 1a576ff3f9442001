"""How far rounding to a lower precision moves each tensor of a dump.

`dump` measures this by imitating each precision, and keeps it in the file's metadata. `diff` then
allows a few times as much.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtp_jax.errors import InputError, require_real
from mtp_jax.oracle.scoring.precision import Precision
from mtp_jax.utils.json_fields import parse_json, require_list, require_object

DTYPES = "float16", "bfloat16", "fp8"  # From the finest to the coarsest.
_SAFETY_FACTOR = 3
_SPARE_CHOICES = 3  # A short dump may have a few near-ties where the imitation had none.
_UNMEASURED = 24  # In units of rounding. For bfloat16 it makes about 0.1.


class Noise(NamedTuple):
    """The errors of a tensor's rows. For `experts`, `typical` is the share of rows that differ."""

    typical: float
    worst: float


def row_errors(name: str, ours: np.ndarray, theirs: np.ndarray) -> Float[np.ndarray, " rows"]:
    """Each row's error relative to its norm. A row is a head of a state, and otherwise a token."""
    if name.endswith("experts"):
        return (np.sort(ours) != np.sort(theirs)).any(1).astype(float)
    with np.errstate(all="ignore"):
        return np.array([_relative_error(a, b) for a, b in zip(ours, theirs, strict=True)])


def _relative_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    a = ours.astype(np.float64)
    b = theirs.astype(np.float64)
    return float(np.linalg.norm(a - b) / np.max([np.linalg.norm(a), np.linalg.norm(b), 1e-30]))


def noise_of(name: str, ours: np.ndarray, rounded: np.ndarray) -> Noise:
    errors = np.append(np.nan_to_num(row_errors(name, ours, rounded)), [] if len(ours) else [0])
    typical = errors.mean() if name.endswith("experts") else np.median(errors)
    return Noise(float(typical), float(errors.max()))


def allowance(name: str, noise: Noise | None, dtype: str, rows: int) -> Noise:
    """The errors that rounding to `dtype` explains, given the noise if a dump has measured it."""
    unit = Precision(dtype).stored_error * (16 if dtype == "fp8" else 1)
    if name.endswith("experts"):
        share = 2 * _UNMEASURED * unit if noise is None else _SAFETY_FACTOR * noise.typical
        return Noise(share + _SPARE_CHOICES / rows, 1)
    if noise is None:
        return Noise(_UNMEASURED * unit / 2, _UNMEASURED * unit)
    return Noise(*(_SAFETY_FACTOR * max(error, unit / 2) for error in noise))


def to_metadata(measured: Mapping[str, Mapping[str, Noise]]) -> dict[str, str]:
    return {f"noise.{dtype}": json.dumps(by_name) for dtype, by_name in measured.items()}


def from_metadata(metadata: Mapping[str, str], dtype: str) -> dict[str, Noise]:
    key = f"noise.{dtype}"
    found = {}
    for name, pair in require_object(key, parse_json(metadata.get(key, "{}"))).items():
        errors = [require_real(key, error, 0) for error in require_list(key, pair)]
        if len(errors) != len(Noise._fields):
            raise InputError(f"{key} must hold two numbers for each tensor")
        found[name] = Noise(*errors)
    return found
