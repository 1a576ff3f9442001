"""Decides whether the C++ kernels can be used: they must build, and pass a quick self-check."""

import warnings
from functools import cache

from mtp_jax.ops import Numerics
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.native import build
from mtp_jax.ops.selfcheck import cases
from mtp_jax.ops.selfcheck.checks import check


@cache
def check_native() -> build.Unavailable | None:
    """Load the kernels and compare a few with their references. Return None if they can be used."""
    if unavailable := build.load():
        return unavailable
    for case in (
        cases.linear_case(13, (101, 1056), "bfloat16", Numerics(exact=False)),
        cases.linear_case(70, (101, 288), "bfloat16", Numerics(exact=False)),
    ):
        if fault := check(case, Kernels(native=True)).fault:
            return build.Unavailable(f"a correct build, but {case.operation} {fault}", broken=True)
    return None


def cpu_kernels() -> Kernels:
    """Choose the C++ kernels if they work, and otherwise the references.

    A machine without a compiler or the instructions falls back quietly. One that has both is
    warned, since there the kernels should have worked.
    """
    unavailable = check_native()
    if unavailable and unavailable.broken:
        warnings.warn(
            f"the C++ kernels need {unavailable.reason}; the slower XLA backend runs instead",
            stacklevel=2,
        )
    return Kernels(native=unavailable is None)
