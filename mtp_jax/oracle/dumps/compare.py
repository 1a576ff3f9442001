"""Compares two dumps, tensor by tensor, in the order in which the model computes them."""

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
_UNREADABLE_DTYPES = ("F8", "F6_", "F4", "C")  # Prefixes of safetensors' names for them.


@dataclass(frozen=True)
class Difference:
    """How one tensor differs between two dumps."""

    name: str
    # The largest error of a row, relative to the row's norm. None if they cannot be compared.
    error: float | None
    departs: bool
    detail: str


def compare(first: Path, second: Path, tolerance: float) -> tuple[list[Difference], list[str]]:
    """Compare each documented tensor that both files have. Also return the names left out."""
    with _opened(first) as ours, _opened(second) as theirs:
        shared = set(ours.keys()) & set(theirs.keys())
        if "token_ids" in shared:
            our_tokens = ours.get_tensor("token_ids").ravel()
            their_tokens = theirs.get_tensor("token_ids").ravel()
            if not np.array_equal(our_tokens, their_tokens):
                raise InputError(f"{first} and {second} are dumps of different tokens")
        names = sorted(filter(_order, shared), key=_order)
        if not names:
            raise InputError(f"{first} and {second} share no tensor with a documented name")
        differences = [
            _difference(name, ours.get_tensor(name), theirs.get_tensor(name), tolerance)
            for name in names
        ]
        left_out = {*ours.keys(), *theirs.keys()} - {"token_ids", *names}
        return differences, sorted(left_out)


def _order(name: str) -> tuple[int, ...]:
    """A key that sorts tensors in the order of computing. It is empty for an undocumented name."""
    if name == "embeddings":
        return (0,)
    match = _NAME.fullmatch(name)
    if match is None:
        return ()
    layer, head, part = match.groups()
    if layer:
        return 1, int(layer), _PARTS.index(part)
    return 3 if head else 2, 0, _PARTS.index(part)


def _difference(name: str, ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> Difference:
    """Compare row by row. A row is a head of a recurrent state, and otherwise a token."""
    is_state = name.endswith("state")
    axes = 3 if is_state else 2
    ours = _without_batch_axis(ours, axes)
    theirs = _without_batch_axis(theirs, axes)
    if ours.shape != theirs.shape or ours.ndim != axes:
        return Difference(name, None, True, f"the shapes are {ours.shape} and {theirs.shape}")
    if not ours.size:
        return Difference(name, 0.0, False, "")

    if name.endswith("experts"):
        errors = (np.sort(ours) != np.sort(theirs)).any(1).astype(float)
        tolerance = 0.5  # Any other choice of experts departs.
    else:
        with np.errstate(all="ignore"):
            errors = np.array([_relative_error(a, b) for a, b in zip(ours, theirs, strict=True)])
    wrong = np.flatnonzero(~(errors <= tolerance))  # Written so that NaN counts as wrong.
    if not wrong.size:
        return Difference(name, float(errors.max()), False, "")

    unit = "head" if is_state else "token"
    first = wrong[0] + 1 if name.startswith("mtp.") else wrong[0]  # The MTP head starts at token 1.
    detail = f"from {unit} {first}, in {len(wrong)} of {len(ours)} {unit}s"
    if not np.isfinite(errors).all():
        return Difference(name, None, True, f"{detail}; not finite")
    return Difference(name, float(errors.max()), True, detail)


def _without_batch_axis(x: np.ndarray, axes: int) -> np.ndarray:
    return x[0] if x.ndim > axes and len(x) == 1 else x


def _relative_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    a = ours.astype(np.float64)
    b = theirs.astype(np.float64)
    return float(np.linalg.norm(a - b) / np.max([np.linalg.norm(a), np.linalg.norm(b), 1e-30]))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open a dump, and check that every tensor that will be read from it can be."""
    try:
        file: Any = safe_open(path, "numpy")
    except SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}") from None
    with file:
        metadata = file.metadata() or {}
        is_ours = metadata.get("format") == METADATA["format"]
        if is_ours and metadata.get("version") != METADATA["version"]:
            raise InputError(f"{path} is a dump from a later release")
        for name in file.keys():  # noqa: SIM118 (it is not a dict)
            dtype = file.get_slice(name).get_dtype()
            if not dtype.startswith(_UNREADABLE_DTYPES):
                continue
            if name == "token_ids":
                raise InputError(f"{path}: {name} is {dtype}; save it as int32")
            if _order(name):
                raise InputError(f"{path}: {name} is {dtype}; save it as float32")
        yield file
