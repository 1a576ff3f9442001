"""Decides whether the C++ kernels can be used: they must build, and pass a quick self-check."""

import warnings
from functools import cache

from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.native import build
from mtp_jax.ops.selfcheck.native_faults import first_fault


@cache
def check_native() -> build.Unavailable | None:
    """Load the kernels and check each of them. Return None if they can be used."""
    if unavailable := build.load():
        return unavailable
    if fault := first_fault():
        return build.Unavailable(f"a correct build, but {fault}", broken=True)
    return None


def cpu_kernels() -> Kernels:
    """Choose the C++ kernels if they work, and otherwise the references.

    Only a processor that lacks the instructions falls back quietly, since it has no other choice.
    """
    unavailable = check_native()
    if unavailable and build.instructions():
        _warn_once(unavailable.reason)
    return Kernels(native=unavailable is None)


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"the C++ kernels need {reason}; the XLA backend runs instead, which is slower and rounds "
        "differently",
        stacklevel=3,
    )
