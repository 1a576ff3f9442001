"""Every program that `doctor`, the start-up check and the GPU report would run on a GPU compiles.

CI compiles a few of each kind. With `-rP` each test shows its CPU-seconds, and compiling is most
of `doctor`'s time on a GPU.
"""

import math
import re
import runpy
import time
from dataclasses import replace
from functools import cache

import jax
import pytest

from mtp_jax import SamplingParams
from mtp_jax.checkpoint import random_weights
from mtp_jax.engine import kernel_cases
from mtp_jax.engine.kernel_cases import start_up_cases
from mtp_jax.engine.options import Options
from mtp_jax.engine.programs import jitted
from mtp_jax.engine.programs.samplers import Samplers
from mtp_jax.model.network import weight_shapes
from mtp_jax.model.sharding import shard_indices
from mtp_jax.ops.kernels import OPERATIONS, Kernels
from mtp_jax.ops.selfcheck.bandwidth import row_sums
from mtp_jax.ops.selfcheck.checks import jitted as jitted_case
from mtp_jax.ops.selfcheck.checks import jitted_rerun
from mtp_jax.sampling.logits import Sampler
from mtp_jax.tools.doctor import kernels, large_arrays, promise
from mtp_jax.tools.doctor.run import built_in_capacity
from mtp_jax.tools.plan.cards import CARDS
from mtp_jax.tools.plan.compiled import abstract_call, compile_program
from mtp_jax.tools.plan.deviceless import compile_and_report, gpu_mesh
from testkit import ROOT
from testkit.deployments import REPORTED_KERNELS, planned

REPORT = runpy.run_path(str(ROOT / "scripts" / "gpu_report.py"))
KERNELS = Kernels(OPERATIONS, gpu=True)
VARIANTS = promise.variants(Options(), gpu=True)
PREFILLS = sorted({variant.blocks for variant in VARIANTS})
IN_CI = pytest.mark.hopper
LONG = pytest.mark.thorough
pytestmark = pytest.mark.usefixtures("lowering_audit", "cpu_seconds")


@pytest.fixture
def cpu_seconds():
    began = time.process_time()
    yield
    print(f"{time.process_time() - began:.0f} CPU-seconds")


@cache
def capacity_of(model):
    """Of `doctor`'s own model, or of one of the report's on an H200."""
    if model == "doctor":
        return built_in_capacity(Options())
    return planned(
        "80B-FP8-1xH200",
        model=ROOT / REPORT["MODELS"][model],
        hf_overrides=REPORT["FP8"],
        max_num_seqs=REPORT["BATCHES"]["many"],
        max_model_len=REPORT["MAX_MODEL_LEN"],
        num_speculative_tokens=max(REPORT["DRAFTS"]),
    )[2]


def tiered(*values, in_ci, id=None):
    return pytest.param(*values, marks=IN_CI if in_ci else LONG, id=id)


def recipes(cases, in_ci):
    names = [recipe.func.__name__ for recipe in cases]
    return [
        tiered(recipe, in_ci=name in in_ci, id=name)
        for recipe, name in zip(cases, names, strict=True)
    ]


def mesh():
    return gpu_mesh(1, CARDS["h200"].memory)


def compiled(function, *arrays, **static):
    """`function`, compiled for the card with no spill."""
    card = jax.NamedSharding(mesh(), jax.P())
    given = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=card), arrays)
    with jax.sharding.use_abstract_mesh(card.mesh.abstract_mesh):
        program, _, uses = compile_and_report(function.lower(*given, **static))
    REPORTED_KERNELS.update(use.name for use in uses)
    assert not [use for use in uses if use.spilled_bytes]
    return program


def has_kernel(program):
    return 'custom_call_target="mosaic_gpu' in program.as_text()


def compile_check(case):
    """The three programs of `checks.check`."""
    assert has_kernel(compiled(jitted_case(case, KERNELS), *case.arrays)), case
    assert has_kernel(compiled(jitted_rerun(case, KERNELS), *case.rerun.arrays)), case
    assert not has_kernel(compiled(jitted_case(case, Kernels()), *case.arrays)), case


def compile_step(capacity, name, size, k=0):
    program = compile_program(name, capacity, KERNELS, mesh(), k, size)
    print(replace(program, kernels=[]))
    REPORTED_KERNELS.update(use.name for use in program.kernels)
    assert not [use for use in program.kernels if use.spilled_bytes]
    assert program.temporary_bytes <= capacity.workspace_bytes
    assert program.state_in_place
    if name == "decode":
        assert (program.graphs, program.host_syncs, program.branches) == (1, 0, 0)


@LONG
@pytest.mark.parametrize("model", ["80b", "27b"])
def test_the_check_at_start_up(model):
    """A case that did not compile would cost the engine a correct kernel."""
    for recipe in start_up_cases(capacity_of(model).footprint):
        compile_check(recipe())


@IN_CI
def test_doctor_repeats_the_80bs_check_at_start_up():
    own, real = (start_up_cases(capacity_of(model).footprint) for model in ("doctor", "80b"))
    assert list(map(repr, own)) == list(map(repr, real))


@pytest.mark.parametrize("recipe", recipes(kernel_cases.REAL, {"add_norm_case"}))
def test_doctors_comparisons_with_the_reference(recipe):
    compile_check(recipe())


# CI takes one operation that returns its result, and one that works in place.
@pytest.mark.parametrize(
    "recipe", recipes(kernel_cases.TIMED, {"add_norm_case", "delta_keep_case"})
)
def test_doctors_timings(recipe):
    case = recipe()
    assert has_kernel(compiled(kernels.timing_loop(case, KERNELS)[0], case.arrays))


@IN_CI
@pytest.mark.parametrize("recipe", kernel_cases.LARGE, ids=lambda recipe: recipe.func.__name__)
def test_doctors_arrays_of_more_than_32_bits(recipe):
    """Both stacks of experts, both pools or the state are that large. Stacks can share memory."""
    case = recipe()
    program = compiled(large_arrays.enlarged(case, KERNELS), *case.arrays)
    assert has_kernel(program)
    entry = program.as_text().partition("ENTRY ")[2]
    made = re.findall(r" = \w+\[([\d,]+)\]\S* (?:fusion|pad)\(", entry)
    sizes = [math.prod(map(int, shape.split(","))) for shape in made]
    is_state = case.operation.startswith("delta")
    assert sum(size > 2**32 for size in sizes) == (1 if is_state else 2)
    live_at_once = 1 if case.operation == "mixture" else 2
    assert (
        live_at_once * 2**32
        < program.memory_analysis().temp_size_in_bytes
        < (4.6 if is_state else 4.1) * 2**32
    )


@LONG
@pytest.mark.parametrize("blocks", PREFILLS)
def test_the_prefills_of_doctors_promise(blocks):
    compile_step(capacity_of("doctor"), "prefill", blocks)


@LONG
@pytest.mark.parametrize(("k", "rows"), [(x.k, x.rows) for x in VARIANTS])
def test_the_decodes_of_doctors_promise(k, rows):
    compile_step(capacity_of("doctor"), "decode", rows, k)


@LONG
@pytest.mark.parametrize("model", REPORT["MODELS"])
def test_the_reports_prefill(model):
    compile_step(capacity_of(model), "prefill", capacity_of(model).blocks_per_step)


@LONG
@pytest.mark.parametrize("k", REPORT["DRAFTS"])
@pytest.mark.parametrize("rows", REPORT["BATCHES"].values())
@pytest.mark.parametrize("model", REPORT["MODELS"])
def test_the_reports_decodes(model, rows, k):
    compile_step(capacity_of(model), "decode", rows, k)


@pytest.mark.parametrize(
    "model",
    [pytest.param("doctor", marks=IN_CI), *(pytest.param(x, marks=LONG) for x in REPORT["MODELS"])],
)
def test_the_small_programs_around_a_step(model):
    """Those that make the weights and the state, start a request, and measure the bandwidth."""
    capacity = capacity_of(model)
    footprint = capacity.footprint
    setup, _, state, _ = abstract_call("decode", capacity, KERNELS, mesh(), 0)[1]
    card = jax.NamedSharding(mesh(), jax.P())
    index = jax.ShapeDtypeStruct((), "i4")
    sampler = Sampler.of(SamplingParams(), 0, [], [], footprint.config.vocab_size, False)
    snapshot = jax.eval_shape(jitted.take, state.slots.recurrence, index)

    def from_nothing(function):
        return compiled(jax.jit(function, out_shardings=card))

    from_nothing(lambda: jitted.new_state(setup, *capacity.rows))
    from_nothing(random_weights.normal_run)
    compiled(jitted.put, state.slots.samplers, index, Samplers.row(sampler, len(sampler.banned)))
    compiled(jitted.take, state.slots.recurrence, index)
    compiled(jitted.put, state.slots.recurrence, index, snapshot)
    compiled(row_sums, jax.ShapeDtypeStruct((1 << 17, 4096), "f4"))
    run = jax.eval_shape(random_weights.normal_run)
    paths = {footprint.weights[path]: path for path in footprint.weights}
    for held, path in paths.items():
        shape = weight_shapes(footprint.config)[path]
        indices = shard_indices(path, shape, footprint.config, 0, 1)
        offsets = random_weights.run_offsets(path, shape, indices)
        maker = compiled(random_weights.random_shard, run, offsets, run.update(shape=()), like=held)
        assert maker.memory_analysis().temp_size_in_bytes <= 2 * run.size * 4, path
