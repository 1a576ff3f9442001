"""The real programs, compiled to sm_90a at full size with no device."""

import math
import re

import jax
import pytest
from deployments import DEPLOYMENTS, planned

from mtp_jax.engine.footprint import size_in_bytes
from mtp_jax.planning import compiled
from mtp_jax.planning.plan import compile_on, kernels_on

pytestmark = pytest.mark.hopper
KERNELS = {
    "decode": {"linear", "attention", "delta_step"},
    "prefill": {"linear", "attention", "delta_solve", "delta_carry"},
    "score": {"linear"},
}
# What may have the shape of a whole stack or pool: it passes the array on, or updates it in place.
_NO_COPY = {"parameter", "bitcast", "get-tuple-element", "scatter", "dynamic-update-slice"}
_uses = []  # Mosaic reports a kernel once in a process.


def copies(hlo, sizes):
    """Instructions that make a new array with one of these numbers of elements."""
    bodies = dict(
        re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL)
    )
    fused, found = set(re.findall(r" fusion\(.*calls=%([\w.-]+)", hlo)), []
    for body in (body for name, body in bodies.items() if name not in fused):
        for shape, kind, rest in re.findall(r" = \w+\[([\d,]+)\]\S* ([\w-]+)\((.*)", body):
            if kind == "fusion":
                inner = bodies[re.search(r"calls=%([\w.-]+)", rest)[1]]
                kind = "scatter" if re.search(r" (scatter|dynamic-update-slice)\(", inner) else kind
            if kind not in _NO_COPY and math.prod(map(int, shape.split(","))) in sizes:
                found.append(f"{kind} {shape}")
    return found


@pytest.mark.parametrize("work", ["decode", "prefill", "float32 scoring"])
@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_the_programs_fit_in_place_with_no_spill_and_no_copy(name, work, monkeypatch):
    scoring = work == "float32 scoring"
    card, options, capacity = planned(
        name, **{"dtype": "float32", "max_model_len": None} if scoring else {}
    )
    texts, compile_and_report = [], compiled.compile_and_report

    def keeping_the_text(lowered):
        result = compile_and_report(lowered)
        texts.append(result[0].as_text())
        return result

    monkeypatch.setattr(compiled, "compile_and_report", keeping_the_text)
    footprint, state = capacity.footprint, compiled._state(capacity)
    stacks = [x for path, x in footprint.weights.items() if ".experts." in path]
    large = [getattr(x, "values", x) for x in stacks] + jax.tree.leaves(
        [state.pages, state.slots.memory]
    )
    for which in ["prefill", "score"] if scoring else [work]:
        program = compile_on(card, options, capacity, which)
        print(
            name,
            work,
            f"{program.temporary_bytes / 1e9:.2f} of {capacity.workspace_bytes / 1e9:.2f} GB,",
            f"{program.launches} launches, {program.collectives} collectives",
        )
        assert program.total_bytes <= capacity.available_bytes
        assert (
            program.temporary_bytes
            <= capacity.workspace_bytes
            < size_in_bytes(footprint.weights) / 2
        )
        assert program.state_in_place
        assert not copies(texts[-1], {x.size for x in large})
        assert bool(program.collectives) == (footprint.devices > 1)
        assert not re.search(rf"{footprint.config.vocab_size}\]\S*\)? sort\(|all-reduce", texts[-1])
        _uses.extend(program.kernels)
        if kernels_on(card, options, capacity).pallas:
            assert KERNELS[which] <= {use.name for use in _uses}
            assert not re.search(r"__cublas| dot\(", texts[-1])
        assert not [use for use in program.kernels if use.spilled_bytes]


def test_a_copy_would_be_seen():
    hlo = "ENTRY %main (x: u8[4,3]) -> f32[12] {\n  %y = f32[3,4]{1,0} convert(%x)\n}\n"
    assert copies(hlo, {12}) == ["convert 3,4"]
