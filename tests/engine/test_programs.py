"""Properties of the two programs themselves, which hold whatever the traffic."""

import weakref
from collections import deque
from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np
import pytest
from jax.experimental import checkify
from jax.extend.core import Var, jaxprs_in_params

from mtp_jax.checkpoint.formats import expected_formats, shard_shapes
from mtp_jax.config import parse_config
from mtp_jax.engine.batches import decode_batch
from mtp_jax.engine.programs import jitted
from mtp_jax.engine.programs.setup import Setup
from mtp_jax.engine.programs.state import empty_state
from mtp_jax.engine.scheduler.sequence import Sequence
from mtp_jax.model.stacks import stacked_shapes
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.selfcheck.native import cpu_kernels
from mtp_jax.quant.storage import size_in_bytes
from testkit.rig import LIMIT, Rig, compilations, job, varied
from testkit.tiny import CONFIGS


def test_a_dropped_engines_programs_stay_only_while_there_is_room(rig, monkeypatch):
    def programs(eps):
        config = replace(rig.runner.setup.config, norm_eps=eps)
        return weakref.ref(jitted.programs_of(replace(rig.runner.setup, config=config)))

    monkeypatch.setattr(jitted, "_latest", deque())
    monkeypatch.setattr(jitted, "_memory_maps", lambda: 20_000 * len(jitted._latest))
    first, second = programs(0.1), programs(0.2)
    assert programs(0.1)() is first() is not None
    programs(0.3)
    assert (first(), second() is None) == (None, False)


@pytest.mark.slow
def test_nothing_compiles_after_warm_up(checkpoint):
    """No other test uses these sizes, so none can have compiled a program for this one."""
    sizes = {"max_num_seqs": 3, "max_model_len": 200, "max_num_batched_tokens": 128}
    llm = Rig(checkpoint("qwen3_5"), **sizes, num_gpu_blocks_override=5).llm
    llm._engine._loop.k = 2
    llm._engine._loop.scheduler = llm._engine._loop._new_scheduler()
    with compilations() as events:
        llm.warm_up()
    assert events
    jobs = [
        job(60, max_tokens=100, n=3),
        job(1, temperature=0, logprobs=None, stop="e"),
        job(199, prompt_logprobs=20, top_k=5, top_p=0.5, min_p=0.1, seed=None),
        job(64, logit_bias={1: 2.0}, min_tokens=5, repetition_penalty=1.2, trace=True),
    ]
    with compilations() as events:
        llm.generate([one.ids for one in jobs], [one.params for one in jobs])
        llm.add_request("aborted", "text")
        llm.step()
        llm.abort_request("aborted")
        llm.chat([{"role": "user", "content": "Hello"}])
    assert llm.stats().preemptions
    assert not events


@pytest.mark.slow
def test_no_index_is_out_of_range(rig, monkeypatch):
    """JAX would clamp it silently. checkify lets negative indices pass, so the host sends none."""
    jobs = [job(LIMIT - 2, max_tokens=None), job(1), job(64)]
    rig.begin(jobs, k=3, blocks=2)
    rig.scheduler.free_slots.rotate(1)
    rig.scheduler.pool.free.rotate(6)

    @cache
    def checked(program):
        plain = partial(program.function, rig.runner.setup)
        return jax.jit(checkify.checkify(plain, checkify.index_checks))

    def run(program, batch):
        assert all((leaf >= 0).all() for leaf in jax.tree.leaves(batch))
        error, (state, result) = checked(program)(rig.runner.weights, rig.runner.state, batch)
        error.throw()
        rig.runner._state = state
        return result

    monkeypatch.setattr(rig.runner, "run", run)
    with rig.decoding_padded_to(4), rig.prefill_padded_to(2):
        for index, one in enumerate(jobs):
            rig.add(str(index), one, varied(3))
        while rig.llm.has_unfinished_requests():
            rig.step()
        stray = rig.runner.decode_batch([], 3, {})
        stray.words[:, stray.SCRIPT + stray.k :] = rig.runner.capacity.pages + 1
        with pytest.raises(checkify.JaxRuntimeError, match="out-of-bounds"):
            rig.runner.decode(stray)


def test_a_batch_refuses_what_does_not_fit_in_its_rows():
    seq = Sequence.placed([5], 1, [1, 2, 3])
    with pytest.raises(ValueError, match="structure"):
        decode_batch([seq], 0, {}, 2, table_width=2)
    with pytest.raises(IndexError):
        decode_batch([seq, seq], 0, {}, 1, table_width=3)


_MOVES = {
    *("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "dynamic_slice", "gather"),
    *("neg", "pad", "reshape", "select_n", "slice", "split", "squeeze", "stack", "transpose"),
    "unstack",
}


def unordered_arithmetic(jaxpr, products=()):
    """Where the compiler could choose how to round; and which results are unrounded products."""
    products = set(products)
    found = []
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        fed = [isinstance(x, Var) and x in products for x in eqn.invars]
        made = [name == "mul" or (name in _MOVES and any(fed))] * len(eqn.outvars)
        for inner in jaxprs_in_params(eqn.params):
            inputs = [x for x, one in zip(inner.invars, fed, strict=False) if one and name == "jit"]
            faults, outputs = unordered_arithmetic(inner, inputs)
            found = found + faults
            made = outputs if name == "jit" else made
        if eqn.outvars and eqn.outvars[0].aval.dtype == np.float32:
            if name in ("reduce_sum", "cumsum") or (name in ("add", "sub") and any(fed)):
                found.append(f"{name} at {eqn.source_info.traceback.frames[:40]}"[:3000])
            products.update(x for x, one in zip(eqn.outvars, made, strict=True) if one)
    return found, [isinstance(x, Var) and x in products for x in jaxpr.outvars]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_sum_or_multiply_add_is_left_to_the_compiler(rigs, dtype):
    """Either can change with the batch on some processor, though it does not on this one."""
    runner = rigs("qwen3_next", dtype).runner
    faults = []

    for program, batch in (
        (jitted.prefill, runner.prefill_batch([], (), 2)),
        (jitted.decode, runner.decode_batch([], 2, {}, 2)),
    ):
        traced = program.trace(runner.setup, runner.weights, runner.state, batch)
        faults.extend(unordered_arithmetic(traced.jaxpr.jaxpr)[0])
    assert not faults
    for careless in (lambda x: (x * x)[:1] + 1, lambda x: x.sum()):
        assert unordered_arithmetic(jax.make_jaxpr(careless)(np.ones(2, np.float32)).jaxpr)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("native", "layers", "rows", "k"),
    [
        (False, (False, True), 1, 0),
        (False, (False, True), 2, 2),
        (True, (False, False, True) * 2, 1, 0),  # A loop within a loop.
    ],
)
def test_a_step_copies_neither_the_pool_nor_the_experts_nor_the_slots(native, layers, rows, k):
    """Each is made far larger than all else, and the step's own memory must not follow."""
    kernels = cpu_kernels() if native else Kernels()
    if kernels.native != native:
        pytest.skip("needs the C++ kernels")
    config = parse_config(CONFIGS["qwen3_next"] | {"num_experts": 2048})
    config = replace(config, mlps=config.mlps[:1] * len(layers), full_attention=layers)
    setup = Setup(config, "bfloat16", kernels)
    weights = stacked_shapes(shard_shapes(config, expected_formats(config, "bfloat16"), 1), kernels)
    state = jax.eval_shape(partial(empty_state, config, "bfloat16", 1024, 8192, 0))
    batch = decode_batch([], k, {}, rows, table_width=4096)
    memory = jitted.decode.lower(setup, weights, state, batch).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= size_in_bytes(state)
    assert memory.temp_size_in_bytes < 1 << 20 < size_in_bytes(state.slots.deltanet.conv)
