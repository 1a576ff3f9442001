"""The engine's programs for the real models, compiled for GPUs with no device."""

import json
import math
import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import jax
import jax.extend
import jax.numpy as jnp
import optax
import pytest

from mtp_jax.checkpoint.contents import Contents
from mtp_jax.checkpoint.folder import read_config
from mtp_jax.checkpoint.layout import layout
from mtp_jax.drafters.dflash.config import parse_dflash_config
from mtp_jax.engine.kernel_cases import start_up_cases
from mtp_jax.engine.options import Options
from mtp_jax.engine.programs.setup import Setup
from mtp_jax.errors import InputError
from mtp_jax.model.stacks import stacked_shapes
from mtp_jax.ops.pallas import tuning
from mtp_jax.ops.pallas.architecture import SM_90
from mtp_jax.ops.selfcheck.checks import jitted, jitted_rerun
from mtp_jax.policy.batch import packed
from mtp_jax.policy.forward import in_loops, stacked
from mtp_jax.policy.parameters import Parameters
from mtp_jax.policy.policy import evaluate
from mtp_jax.quant.nvfp4 import Nvfp4Format
from mtp_jax.quant.storage import size_in_bytes
from mtp_jax.tools.plan import compiled, deviceless
from mtp_jax.tools.plan.cards import CARDS
from mtp_jax.tools.plan.deviceless import gpu_mesh, lowering_for
from mtp_jax.tools.plan.plan import capacity_on, compile_on, kernels_on
from mtp_jax.training.head_loss import Packed
from mtp_jax.training.students import HeadStudent
from mtp_jax.training.trainer import start_state, update
from mtp_jax.training.tuning import Recipe
from testkit.deployments import (
    ATTENTION_ONLY,
    DENSE,
    DEPLOYMENTS,
    OTHER_CARDS,
    REPORTED_KERNELS,
    cut,
    planned,
)
from testkit.dflash_models import DFLASH2_27B, DFLASH_27B

KERNELS = {
    "decode": {
        *("linear", "add_norm", "prepare", "attention", "join", "delta_step", "delta_keep"),
        *("threshold", "draw", "score"),
    },
    "prefill": {"linear", "add_norm", "attention", "delta_inputs", "delta_scan", "delta_norm"},
    "score": {"linear", "score"},
}
# What may have the shape of a whole stack or pool: it passes the array on, or updates it in place.
_NO_COPY = {"parameter", "bitcast", "get-tuple-element", "scatter", "dynamic-update-slice"}


def copies(hlo, sizes):
    """Instructions that make a new array with one of these numbers of elements."""
    bodies = dict(
        re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL)
    )
    fused = set(re.findall(r" fusion\(.*calls=%([\w.-]+)", hlo))
    found = []
    for body in (body for name, body in bodies.items() if name not in fused):
        for shape, kind, rest in re.findall(r" = \w+\[([\d,]+)\]\S* ([\w-]+)\((.*)", body):
            if kind == "fusion":
                inner = bodies[re.search(r"calls=%([\w.-]+)", rest)[1]]
                kind = "scatter" if re.search(r" (scatter|dynamic-update-slice)\(", inner) else kind
            if kind not in _NO_COPY and math.prod(map(int, shape.split(","))) in sizes:
                found.append(f"{kind} {shape}")
    return found


def readers_of_stacks(hlo):
    """The kinds of instruction that read the layers' weights but one, or a view of them."""
    stacks = set()
    kinds = set()
    entry = hlo.partition("ENTRY ")[2]
    for name, kind, operands, rest in re.findall(r"%(\S+) = .*? ([\w-]+)\((.*?)\)(.*)", entry):
        if "post_attention_layernorm" in rest:  # XLA applies this gain to the router's input.
            continue
        if kind == "parameter" and re.search(r"'drafter.*(norm.weight|base_kernel)", rest):
            continue  # These are a block drafter's vectors, which are in no stack.
        reads = not stacks.isdisjoint(re.findall(r"%([\w.-]+)", operands))
        if (kind == "parameter" and "[\\'layers." in rest) or (kind == "bitcast" and reads):
            stacks.add(name)
        elif reads and kind != "tuple":  # A tuple hands them to a loop that repeats these layers.
            kinds.add(kind)
    return kinds


def kernels_with_moving_buffers(hlo):
    """Those that use the batch or the result, which lie elsewhere in each step.

    XLA would then update the CUDA graph in each step. Weights, state and temporaries stay put.
    """
    lines = re.findall(r"%(\S+) = .*? ([\w-]+)\((.*?)\)(.*)", hlo.partition("ENTRY ")[2])
    moving = {
        name for name, kind, _, rest in lines if kind == "parameter" and "batch.words" in rest
    }
    assert len(moving) == 1
    operands_of = {name: re.findall(r"%([\w.-]+)", operands) for name, _, operands, _ in lines}
    kind_of = {name: kind for name, kind, _, _ in lines}
    found = []
    for name, operands in operands_of.items():
        if not moving.isdisjoint(operands) and kind_of[name] == "bitcast":
            moving.add(name)
        elif not moving.isdisjoint(operands) and kind_of[name] == "custom-call":
            found.append(name)
    result = operands_of[lines[-1][0]][-1]
    while kind_of[result] in ("bitcast", "get-tuple-element"):
        (result,) = operands_of[result]
    return found + [result] * (kind_of[result] == "custom-call")


@pytest.fixture
def hlo(monkeypatch, lowering_audit):
    """The text of each program that gets compiled, without the code of its Pallas kernels."""
    texts = []
    compile_and_report = compiled.compile_and_report

    def keeping_the_text(lowered):
        result = compile_and_report(lowered)
        texts.append(re.sub(r"backend_config=.*", "", result[0].as_text()))
        return result

    monkeypatch.setattr(compiled, "compile_and_report", keeping_the_text)
    return texts


THOROUGH = pytest.mark.thorough
WORK = ["defaults", "prefill", "scoring"]
SETTINGS = {
    "defaults": {"num_speculative_tokens": None},
    "one request": {"max_num_seqs": 1},
    "256 requests": {"num_speculative_tokens": None, "max_num_seqs": 256},
    "scoring": {"dtype": "float32"},
    "score alone": {"dtype": "float32"},
}
PROGRAMS = {
    "prefill": ["prefill"],
    "scoring": ["prefill", "score"],
    "score alone": ["score"],
}
IN_CI = {
    "80B-FP8-1xH200": ["one request", "prefill"],
    "27B-FP8-1xH100": ["score alone"],
}
LAUNCHES = {  # In a step, with the head and the sampler. Lower them as launches are saved.
    ("80B-FP8-1xH200", "one request"): 500,
}
CASES = [
    *(pytest.param(name, work, marks=pytest.mark.hopper) for name in IN_CI for work in IN_CI[name]),
    *(
        pytest.param(name, work, marks=THOROUGH)
        for name in DEPLOYMENTS
        for work in WORK
        if work not in IN_CI.get(name, [])
    ),
    pytest.param("80B-FP8-1xH200", "256 requests", marks=THOROUGH),
]


def checked(hlo, card, options, capacity, which):
    """Compile a program, and check that it fits and works in place, with no spill and no copy."""
    footprint = capacity.footprint
    state = compiled.state_shard(capacity)
    kernels = kernels_on(card, options, capacity)
    stacks = stacked_shapes(footprint.weights, kernels)
    experts = [jax.tree.leaves(stack)[0] for path, stack in stacks.items() if ".experts." in path]
    cached = jax.tree.leaves([state.pages, state.slots.deltanet.recurrent_state])
    large = {
        x.size
        for x in [*experts, *cached, state.slots.deltanet.conv, state.slots.deltanet.log.update]
    }
    large |= {x.size // x.shape[1] for x in cached}  # One layer's part.
    program = compile_on(card, options, capacity, which)
    print(replace(program, kernels=[]), f"workspace {capacity.workspace_bytes}")
    assert program.total_bytes <= capacity.available_bytes
    assert program.temporary_bytes <= capacity.workspace_bytes < capacity.parts["weights"] / 2
    assert program.state_in_place
    has_nvfp4 = Nvfp4Format(modelopt=True) in footprint.formats.values()  # Three arrays a matrix.
    unstacked = len(jax.tree.leaves(footprint.drafting.params))
    if kernels.pallas:  # XLA's own matmuls get each layer's matrices as separate buffers.
        assert program.buffers - unstacked <= (175 if has_nvfp4 else 150)
    assert not copies(hlo[-1], large)
    assert bool(program.collectives) == (footprint.devices > 1)
    assert not re.search(rf"{footprint.config.vocab_size}\]\S*\)? sort\(|all-reduce", hlo[-1])
    REPORTED_KERNELS.update(kernel.name for kernel in program.kernels)
    if kernels.pallas:
        assert KERNELS[which] <= REPORTED_KERNELS
        assert not re.search(r"__cublas| dot\(", hlo[-1])
        assert which == "score" or readers_of_stacks(hlo[-1]) == {"custom-call"}
        if which == "decode":  # With no branch, a sampled step is the same graph as a greedy one.
            assert (program.graphs, program.host_syncs, program.branches) == (1, 0, 0)
            assert footprint.devices > 1 or not kernels_with_moving_buffers(hlo[-1])
    assert not [use for use in program.kernels if use.spilled_bytes]
    return program


@pytest.mark.parametrize(("name", "work"), CASES)
def test_a_program_fits_in_place_with_no_spill_and_no_copy(hlo, name, work):
    card, options, capacity = planned(name, **SETTINGS.get(work, {}))
    for which in PROGRAMS.get(work, ["decode"]):
        launches = checked(hlo, card, options, capacity, which).launches_per_step
        assert launches <= LAUNCHES.get((name, work), math.inf)
    if work == "one request":
        check_that_one_request_fills_the_card(card, options, capacity)


@pytest.mark.parametrize(
    ("drafter", "k", "which"),
    [
        pytest.param(DFLASH2_27B, 7, "decode", marks=THOROUGH, id="DFlash 2"),
        pytest.param(DFLASH2_27B, 7, "prefill", marks=THOROUGH, id="DFlash 2, prefill"),
        pytest.param(DFLASH_27B, 15, "decode", marks=THOROUGH, id="DFlash"),
    ],
)
def test_the_27b_with_a_block_drafter_has_no_spill_and_no_copy(hlo, tmp_path, drafter, k, which):
    (tmp_path / "config.json").write_text(json.dumps(drafter))
    config = {"method": "dflash", "model": str(tmp_path)}
    plan = planned("27B-FP8-1xH100", speculative_config=config, num_speculative_tokens=k)
    checked(hlo, *plan, which)


@pytest.mark.hopper
def test_xla_has_few_launches_in_the_mixtures_of_64_requests(hlo):
    card, options, capacity = planned("80B-FP8-1xH200", max_num_seqs=64)
    program = compile_on(card, options, cut(capacity), "decode")
    entry = hlo[-1].partition("ENTRY ")[2]
    assert 0 < len(re.findall(r" fusion\(.*verify.*/mixture/", entry)) <= 4  # In two layers.
    assert not kernels_with_moving_buffers(hlo[-1])
    assert not [use for use in program.kernels if use.spilled_bytes]
    REPORTED_KERNELS.update(kernel.name for kernel in program.kernels)


def test_that_drafter_has_the_published_number_of_parameters():
    shapes = parse_dflash_config(DFLASH2_27B).tensor_shapes.values()
    assert round(sum(map(math.prod, shapes)) / 1e9, 2) == 1.92


TWO_LAYERS_IN_CI = {("27B-int4-1x4090", "prefill"), ("Qwen3-8B-1xH100", "defaults")}
TWO_LAYERS = {
    *((name, work) for name in OTHER_CARDS for work in WORK),
    ("80B-int4-1xH100", "defaults"),
    # With one request it has an MTP head and three drafts.
    *(("Qwen3-8B-1xH100", work) for work in ("defaults", "prefill", "one request")),
}


def run_in_its_own_process(test):
    command = [sys.executable, "-m", "pytest", "-qs", "-m", "", f"{test.path}::{test.name}"]
    environment = os.environ | {"IN_ITS_OWN_PROCESS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    print(result.stdout)
    assert "1 passed" in result.stdout, result.stderr[-2000:]


@pytest.mark.hopper
@pytest.mark.usefixtures("lowering_audit")
def test_plan_finds_the_compiler_with_no_variable_set():
    code = (
        "from mtp_jax.cli import main, plan; from mtp_jax.tools.plan.deviceless import gpu_mesh\n"
        "plan._compile_programs = lambda *_: exit(gpu_mesh(1, 2**30).devices[0].platform)\n"
        "main.main(['plan', '--gpu', 'h100', '--compile'])"
    )
    settings = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=settings, capture_output=True, text=True
    )
    assert done.stderr == "gpu\n"


def test_a_process_compiles_for_only_one_architecture(monkeypatch):
    monkeypatch.setattr(deviceless, "_compiled_for", {"sm_120"})
    with pytest.raises(InputError, match="has compiled for sm_120, so sm_90 needs a new one"):
        deviceless.compile_and_report(jax.jit(abs).lower(1.0))


@pytest.mark.parametrize(
    ("name", "work"),
    [
        pytest.param(*case, marks=pytest.mark.hopper if case in TWO_LAYERS_IN_CI else THOROUGH)
        for case in sorted(TWO_LAYERS)
    ],
)
def test_two_layers_compile_within_each_cards_shared_memory(request, hlo, name, work):
    memory = 80 << 30 if work == "scoring" else None  # Float32 needs more than some cards have.
    card, options, capacity = planned(name, memory, **SETTINGS.get(work, {}))
    if card.architecture != SM_90 and "IN_ITS_OWN_PROCESS" not in os.environ:
        run_in_its_own_process(request.node)
        return
    program = compile_on(card, options, cut(capacity), PROGRAMS.get(work, ["decode"])[0])
    print(replace(program, kernels=[]))
    names = {kernel.name for kernel in program.kernels}
    REPORTED_KERNELS.update(names)
    assert "linear" in names
    assert not re.search(r"__cublas| dot\(", hlo[-1])
    assert program.state_in_place
    assert program.temporary_bytes <= capacity.workspace_bytes
    assert work != "defaults" or (program.graphs, program.host_syncs) == (1, 0)
    spilled = {kernel.name for kernel in program.kernels if kernel.spilled_bytes}
    # Outside sm_90a, attention may spill a few dozen bytes in float32, and in an A100's prefill
    # with an FP8 KV cache.
    may_spill = work == "scoring" or (name, work) == ("35B-FP8-1xA100", "prefill")
    assert spilled <= ({"attention"} if may_spill else set())


@pytest.mark.thorough
@pytest.mark.usefixtures("lowering_audit")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", OTHER_CARDS | ATTENTION_ONLY)
def test_the_start_up_checks_fit_each_cards_shared_memory(name, dtype):
    card, options, capacity = planned(name, 80 << 30, dtype=dtype)
    kernels = kernels_on(card, options, capacity)
    with lowering_for(card.architecture):
        for recipe in start_up_cases(capacity.footprint):
            case = recipe()
            for make, arrays in (jitted, case.arrays), (jitted_rerun, case.rerun.arrays):
                lowered = make(case, kernels).trace(*arrays).lower(lowering_platforms=("cuda",))
                assert "mosaic_gpu" in lowered.as_text(), case


@pytest.mark.hopper
@pytest.mark.usefixtures("lowering_audit")
def test_a_kernel_that_exceeds_a_cards_shared_memory_is_refused():
    card, options, capacity = planned("27B-FP8-1xPRO5000")
    small = replace(card, architecture=card.architecture._replace(shared_bytes=16 << 10))
    with pytest.raises(ValueError, match="exceeds available shared memory"):
        compile_on(small, options, cut(capacity), "score")


def grids(jaxpr):
    """Yield the name and the number of blocks of each Pallas launch."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "mpmd_map":
            yield equation.params["name"], math.prod(equation.params["meshes"][0].grid)
        else:
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from grids(inner)


def check_that_one_request_fills_the_card(card, options, capacity):
    """At 1,024 tokens of context only 16 of attention's 33 splits have a page."""
    mesh = gpu_mesh(1, card.memory)
    kernels = kernels_on(card, options, capacity)
    program, arguments = compiled.abstract_call("decode", capacity, kernels, mesh, 3)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), tuning.overriding(card=card.name):
        launches = list(grids(program.trace(*arguments).jaxpr))
    busy = [(name, count * 16 // 33 if name == "attention" else count) for name, count in launches]
    # These read less than 1 MB, unless log-probabilities are wanted or top-p has no top-k.
    small = {"add_norm", "prepare", "join", "threshold", "score"}
    assert {name for name, count in busy if count < 128} == small
    assert max(count for name, count in busy if name == "join") == 128  # That of the whole window.


@pytest.mark.thorough
@pytest.mark.parametrize("k", [0, 3])
def test_a_layer_of_the_80b_decodes_in_at_most_8_launches(hlo, k):
    card, options, whole = planned("80B-FP8-1xH200", num_speculative_tokens=k)
    eight = cut(whole, whole.footprint.config.full_attention[:8])
    short, long = (checked(hlo, card, options, one, "decode").launches for one in (eight, whole))
    assert long - short <= 8 * (48 - 8)


def test_a_copy_would_be_seen():
    hlo = "ENTRY %main (x: u8[4,3]) -> f32[12] {\n  %y = f32[3,4]{1,0} convert(%x)\n}\n"
    assert copies(hlo, {12}) == ["convert 3,4"]


@pytest.mark.thorough
def test_a_training_step_for_the_27b_head_fits_an_h200_beside_its_teacher(hlo):
    card = CARDS["h200"]
    recipe = Recipe()
    config = read_config(DENSE)
    engine = capacity_on(card, recipe.engine_options({"model": DENSE}, config.context_length))
    stage = recipe.stage(
        HeadStudent(Mock(Contents, tensors=["mtp."]), 3), config, "bfloat16", 1000, 100
    )
    mesh = gpu_mesh(1, card.memory)

    def given(shape, dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))

    weights = engine.footprint.weights
    rows = (recipe.batch_size, recipe.max_length)
    head = {path: given(x.shape, "f4") for path, x in weights.items() if stage.trains(path)}
    state = jax.eval_shape(partial(start_state, stage), head)
    batch = Packed(
        *(given(rows, x) for x in ("i4", "i4", bool)), given((*rows, config.hidden_size), "f4")
    )
    arguments = jax.tree.map(lambda x: given(x.shape, x.dtype), (state, weights, batch))
    step = jax.jit(partial(update, config, stage), donate_argnums=0)
    memory = compiled.compile_and_report(step.lower(*arguments))[0].memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    needed = size_in_bytes([state, head, batch]) + memory.temp_size_in_bytes + results
    print(f"engine {sum(engine.parts.values())}, training {needed}, of {engine.available_bytes}")
    assert needed < engine.spare_bytes
    shapes = re.findall(r"\[([\d,]+)\]", hlo[-1])
    sizes = {math.prod(map(int, x.split(","))) for x in shapes if str(config.vocab_size) in x}
    # Only the two tables are larger than a block's logits, the backbone's and each depth's.
    rows = {size // config.vocab_size for size in sizes}
    assert {count for count in rows if count > 64 * (1 + recipe.depths)} == {config.hidden_size}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "folder", [DENSE, DENSE.with_name("Qwen3.6-35B-A3B")], ids=["27B", "3 layers of the 35B"]
)
def test_a_lora_step_fits_an_h200_beside_its_engine(hlo, folder):
    card = CARDS["h200"]
    sizes = {"max_num_seqs": 8, "num_gpu_blocks_override": 512, "max_num_batched_tokens": 1024}
    options = Options(folder, max_model_len=4096, enable_prefix_caching=False, **sizes)
    engine = capacity_on(card, options)
    engine = engine if folder == DENSE else cut(engine, (False, False, True))
    model = engine.footprint
    pieces = layout(model.config, [], fused_experts=True)
    parameters = Parameters(model.config, "bfloat16", 1, pieces, 16, 1.0, trains_head=False)
    setup = Setup(model.shard, "bfloat16", kernels_on(card, options, engine))
    optimiser = optax.adam(1e-4)

    def inputs():
        weights = {
            path: jnp.zeros(parameters.shapes[path], parameters.stored(path))
            for path in parameters.frozen
        }
        params = {name: jnp.zeros(shape) for name, shape in parameters.param_shapes.items()}
        batch = packed([[0] * 4096], [1], in_loops(parameters.plan, weights, stacked))
        return params, optimiser.init(params), batch

    def step(params, moments, batch):
        gradients = jax.grad(
            lambda x: evaluate(setup, parameters, False, None, x, batch, None).logprobs.mean()
        )(params)
        updates, moments = optimiser.update(gradients, moments)
        return optax.apply_updates(params, updates), moments

    on_card = jax.NamedSharding(gpu_mesh(1, card.memory), jax.P())
    arguments = jax.tree.map(lambda x: x.update(sharding=on_card), jax.eval_shape(inputs))
    with lowering_for(SM_90):
        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments)
        memory = compiled.compile_and_report(lowered)[0].memory_analysis()
    held, temporary = size_in_bytes(arguments), memory.temp_size_in_bytes
    print(f"engine {sum(engine.parts.values())}, held {held}, temporary {temporary}")
    assert held + temporary < engine.spare_bytes, engine.available_bytes
