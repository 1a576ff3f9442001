"""The kernels use shared memory correctly, and each kind of misuse is caught when it is planted.

`PLANTED` lists the faults. The interpreter finds some, and `lowering` the others.
"""

import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from mtp_jax import ops
from mtp_jax.engine.kernel_cases import SMALL
from mtp_jax.engine.kernel_selection import machine_unsupported_reason
from mtp_jax.ops.kernels import OPERATIONS, Kernels
from mtp_jax.ops.selfcheck import cases, checks, step_cases
from mtp_jax.quant.fp8 import FP8
from testkit.kernels import PALLAS_CASES, ROUNDED

if reason := machine_unsupported_reason():
    pytest.skip(f"the kernels need {reason}", allow_module_level=True)


from mtp_jax.ops.pallas import attention, delta_rule, delta_step, mosaic, results, tensor_cores
from testkit import lowering

pytestmark = pytest.mark.hopper
LINEAR = partial(cases.linear_case, 3, (64, 1024), FP8, ROUNDED)
ATTENTION = partial(cases.attention_case, 70, 2, (1, 1, 64), ROUNDED)
DELTA_STEP = partial(step_cases.delta_step_case, 1, 2, (1, 1, 128, 128), ROUNDED, taps=2)


def test_no_kernel_has_a_fault_in_its_lowering():
    audits = [lowering.audit_case(recipe()) for recipe in SMALL + PALLAS_CASES]
    assert not set().union(*(audit.faults for audit in audits))
    sources = "".join(file.read_text() for file in Path(ops.__file__).parent.glob("pallas/*.py"))
    launched = set(re.findall(r"mosaic\.launch\(\s*(\w+),", sources))
    assert set().union(*(audit.kernels for audit in audits)) == launched


class Altered:
    """Mosaic's interface, with some of its functions replaced."""

    def __init__(self, **replacements):
        self.__dict__.update(replacements)

    def __getattr__(self, name):
        return getattr(PLGPU, name)


PLGPU = mosaic.plgpu


def nothing(*arguments, **options):
    pass


def arrive_twice(barrier):
    PLGPU.barrier_arrive(barrier)
    PLGPU.barrier_arrive(barrier)


def read_unwritten(parts, count, eps, interpret, scratch):
    return [mosaic.load(scratch.at[: len(x)], delta_rule.BY_CHANNEL) for x in parts]


UNFENCED = SimpleNamespace(**vars(mosaic) | {"fence": nothing})
NO_BARRIERS = partial(PLGPU.CompilerParams, unsafe_no_auto_barriers=True)
# Each entry has the patch, the case, whether the interpreter sees the fault, and what the audit of
# the lowering reports.
PLANTED = {
    "a reduction across warps in two warpgroups": (
        (delta_rule, "BY_TOKEN", delta_rule.BY_CHANNEL),
        DELTA_STEP,
        False,
        {lowering.SHARED_SCRATCH},
    ),
    "no fence before TMA refills a buffer": (
        (tensor_cores, "mosaic", UNFENCED),
        LINEAR,
        True,
        {lowering.UNFENCED_REUSE},
    ),
    "no fence before the tensor cores read": (
        (tensor_cores, "mosaic", UNFENCED),
        ATTENTION,
        False,
        {lowering.UNFENCED_WRITE, lowering.UNFENCED_REUSE},
    ),
    "no fence before TMA stores": (
        (results, "mosaic", UNFENCED),
        LINEAR,
        True,
        {lowering.UNFENCED_WRITE},
    ),
    "no wait for TMA's store": (
        (results, "plgpu", Altered(wait_smem_to_gmem=nothing)),
        LINEAR,
        True,
        {lowering.UNFINISHED_STORE},
    ),
    "no barriers between warps": (
        (mosaic, "plgpu", Altered(CompilerParams=NO_BARRIERS)),
        LINEAR,
        False,
        {lowering.NO_BARRIERS},
    ),
    "no wait for TMA's load": (
        (attention, "plgpu", Altered(barrier_wait=nothing)),
        ATTENTION,
        False,
        {lowering.UNFINISHED_LOAD},
    ),
    "no barrier between warpgroups": (
        (delta_step, "plgpu", Altered(barrier_arrive=nothing, barrier_wait=nothing)),
        DELTA_STEP,
        True,
        set(),
    ),
    "a barrier's phase that nobody waits for": (
        (delta_step, "plgpu", Altered(barrier_arrive=arrive_twice)),
        DELTA_STEP,
        True,
        set(),
    ),
    "shared memory read before it is written": (
        (delta_rule, "normalised", read_unwritten),
        DELTA_STEP,
        True,
        set(),
    ),
    "a rounding that is left to the compiler": (
        (delta_rule, "no_fma", lambda product: product),
        DELTA_STEP,
        False,
        {lowering.FUSABLE},
    ),
}


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(monkeypatch, fault):
    change, recipe, seen_by_interpreter, in_lowering = PLANTED[fault]
    monkeypatch.setattr(*change)
    found = {cause for _, cause in lowering.audit_case(recipe()).faults}
    interpreted = checks.check(recipe(), Kernels(OPERATIONS)).fault
    assert (interpreted is not None, found) == (seen_by_interpreter, in_lowering)
    assert interpreted or found
