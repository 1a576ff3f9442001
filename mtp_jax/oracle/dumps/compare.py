"""Compares two dumps, in the order in which the model computes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from mtp_jax.errors import InputError
from mtp_jax.oracle.dumps.record import METADATA

_PARTS = ["state", "mixer", "router_logits", "experts", "mlp", "output", "hidden", "logits"]
_NAME = re.compile(rf"(?:layers\.(\d{{1,9}})\.|(mtp)\.)?({'|'.join(_PARTS)})")


@dataclass(frozen=True)
class Difference:
    name: str
    error: float | None  # The worst row's, relative to its length. None if they cannot be compared.
    departs: bool
    detail: str


def compare(first: Path, second: Path, tolerance: float) -> tuple[list[Difference], list[str]]:
    """One for each documented name that both files have; and the names that were left out."""
    with _opened(first) as ours, _opened(second) as theirs:
        shared = set(ours.keys()) & set(theirs.keys())
        if "token_ids" in shared and not np.array_equal(
            *(file.get_tensor("token_ids").ravel() for file in (ours, theirs))
        ):
            raise InputError(f"{first} and {second} are dumps of different tokens")
        names = sorted((name for name in shared if _rank(name)), key=_rank)
        if not names:
            raise InputError(f"{first} and {second} share no tensor with a documented name")
        differences = [
            _difference(name, ours.get_tensor(name), theirs.get_tensor(name), tolerance)
            for name in names
        ]
        return differences, sorted({*ours.keys(), *theirs.keys()} - {"token_ids", *names})


def _rank(name: str) -> tuple[int, ...]:
    if not (found := _NAME.fullmatch(name)):
        return (0,) if name == "embeddings" else ()
    layer, head, part = found.groups()
    return 1 if layer else 3 if head else 2, int(layer or 0), _PARTS.index(part)


def _difference(name: str, ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> Difference:
    axes = 3 if name.endswith("state") else 2
    a, b = (x[0] if x.ndim > axes and len(x) == 1 else x for x in (ours, theirs))
    if a.shape != b.shape or a.ndim != axes:
        return Difference(name, None, True, f"the shapes are {a.shape} and {b.shape}")
    if not a.size:
        return Difference(name, 0.0, False, "")
    if name.endswith("experts"):
        errors = (np.sort(a) != np.sort(b)).any(1).astype(float)
        tolerance = 0.5
    else:
        with np.errstate(all="ignore"):
            errors = np.array([_error(*rows) for rows in zip(a, b, strict=True)])
    if not (wrong := np.flatnonzero(~(errors <= tolerance))).size:
        return Difference(name, float(errors.max()), False, "")
    unit = "head" if axes == 3 else "token"
    first = wrong[0] + name.startswith("mtp.")
    detail = f"from {unit} {first}, in {len(wrong)} of {len(a)} {unit}s"
    if not np.isfinite(errors).all():
        return Difference(name, None, True, f"{detail}; not finite")
    return Difference(name, float(errors.max()), True, detail)


def _error(ours: np.ndarray, theirs: np.ndarray) -> float:
    a = ours.astype(np.float64)
    b = theirs.astype(np.float64)
    return float(np.linalg.norm(a - b) / np.max([np.linalg.norm(a), np.linalg.norm(b), 1e-30]))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        file: Any = safe_open(path, "numpy")
    except SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}") from None
    with file:
        about = file.metadata() or {}
        if (
            about.get("format") == METADATA["format"]
            and about.get("version") != METADATA["version"]
        ):
            raise InputError(f"{path} is a dump from a later release")
        for name in filter(_rank, file.keys()):
            if (dtype := file.get_slice(name).get_dtype()).startswith(("F8", "F6_", "F4", "C")):
                raise InputError(f"{path}: {name} is {dtype}; save it as float32")
        yield file
