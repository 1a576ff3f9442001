"""Compares two dumps, tensor by tensor, in the order in which the model computes them."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from mtp_jax.errors import InputError, located
from mtp_jax.oracle.dumps import noise
from mtp_jax.oracle.dumps.noise import Noise
from mtp_jax.oracle.dumps.record import METADATA

DTYPES = "float32", *noise.DTYPES
_ANY_ERROR = 2.0  # No finite row is further off.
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


@dataclass(frozen=True)
class Comparison:
    differences: list[Difference]
    left_out: list[str]
    dtype: str  # The precision whose rounding was allowed for.
    noise_is_measured: bool  # Otherwise one allowance served for all tensors.


def compare(first: Path, second: Path, tolerance: float, dtype: str = "auto") -> Comparison:
    """Compare each documented tensor that both files have.

    A tensor departs if it exceeds both the tolerance and what rounding to `dtype` explains.
    """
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
        if dtype == "auto":
            dtype = max((_dtype_of(file, names) for file in (ours, theirs)), key=DTYPES.index)
        measured: dict[str, Noise] = {}
        for path, file in (second, theirs), (first, ours):
            with located(str(path)):
                measured |= noise.from_metadata(file.metadata() or {}, dtype)
        judge = _Judge(tolerance, dtype, measured)
        differences = [
            judge(name, ours.get_tensor(name), theirs.get_tensor(name)) for name in names
        ]
        left_out = {*ours.keys(), *theirs.keys()} - {"token_ids", *names}
        return Comparison(differences, sorted(left_out), dtype, bool(measured))


def _dtype_of(file: Any, names: list[str]) -> str:
    """The precision that a dump states, or else one that holds all of a computed tensor exactly.

    The embeddings say nothing, because they are copied from weights in bfloat16.
    """
    if (stated := (file.metadata() or {}).get("dtype")) in DTYPES:
        return stated
    for name in names:
        if name.endswith(("mixer", "mlp", "output", "hidden", "logits")):
            values = file.get_tensor(name)
            for dtype in (jnp.bfloat16, jnp.float16):
                with np.errstate(all="ignore"):
                    is_exact = np.array_equal(values.astype(dtype), values, equal_nan=True)
                if is_exact and np.unique(values).size > 2:
                    return jnp.dtype(dtype).name
            break
    return "float32"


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


class _Judge:
    """It is called with the tensors in order, and remembers the tokens that changed an expert."""

    def __init__(self, tolerance: float, dtype: str, measured: Mapping[str, Noise]) -> None:
        self._tolerance = tolerance
        self._dtype = dtype
        self._measured = measured
        self._first_rerouted = math.inf

    def __call__(self, name: str, ours: np.ndarray, theirs: np.ndarray) -> Difference:
        is_state = name.endswith("state")
        axes = 3 if is_state else 2
        ours = _without_batch_axis(ours, axes)
        theirs = _without_batch_axis(theirs, axes)
        if ours.shape != theirs.shape or ours.ndim != axes:
            return Difference(name, None, True, f"the shapes are {ours.shape} and {theirs.shape}")
        if not ours.size:
            return Difference(name, 0.0, False, "")

        errors = noise.row_errors(name, ours, theirs)
        offset = int(name.startswith("mtp."))  # The MTP head starts at token 1.
        wrong = np.flatnonzero(~(errors <= self._limits(name, errors, offset)))  # NaN is wrong.
        if not wrong.size:
            return Difference(name, float(errors.max()), False, "")
        unit = "head" if is_state else "token"
        detail = f"from {unit} {wrong[0] + offset}, in {len(wrong)} of {len(ours)} {unit}s"
        if not np.isfinite(errors).all():
            return Difference(name, None, True, f"{detail}; not finite")
        return Difference(name, float(errors.max()), True, detail)

    def _limits(self, name: str, errors: np.ndarray, offset: int) -> np.ndarray | float:
        """The error that each row may have."""
        is_choice = name.endswith("experts")
        if self._dtype == "float32":
            return 0 if is_choice else self._tolerance
        allowed = noise.allowance(name, self._measured.get(name), self._dtype, len(errors))
        if is_choice:
            if errors.any():
                self._first_rerouted = min(self._first_rerouted, offset + int(errors.argmax()))
            return float(errors.mean() <= allowed.typical)
        if np.median(errors) > max(allowed.typical, self._tolerance):
            return max(allowed.typical, self._tolerance)
        # Another expert changes its token by any amount, and later tokens through the mixers.
        last = math.inf if name.endswith("state") else offset + np.arange(len(errors))
        is_rerouted = (self._first_rerouted <= last) & np.isfinite(self._first_rerouted)
        return np.where(is_rerouted, _ANY_ERROR, max(allowed.worst, self._tolerance))


def _without_batch_axis(x: np.ndarray, axes: int) -> np.ndarray:
    return x[0] if x.ndim > axes and len(x) == 1 else x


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
