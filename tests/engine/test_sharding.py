"""Tensor parallelism, on virtual CPU devices."""

import jax
import numpy as np
import pytest

from mtp_jax import LLM
from mtp_jax.engine.programs import jitted
from mtp_jax.model.collectives import Collectives
from mtp_jax.model.sharding import AXIS
from mtp_jax.quant.storage import size_in_bytes
from testkit.rig import Rig, compilations, job, varied

slow = pytest.mark.slow
thorough = pytest.mark.thorough


@pytest.mark.parametrize(
    "devices", [pytest.param(n, marks=slow if n == 8 else thorough) for n in (2, 4, 8)]
)
def test_sharded_logits_match_and_each_device_holds_only_its_share(rigs, devices):
    """With 4 and 8 devices the two KV heads are replicated, and FP8 blocks are cut."""
    whole = rigs("broad.fp8", "float32")
    tokens = job(60).prompt
    rig = Rig(whole.folder, dtype="float32", tensor_parallel_size=devices)
    np.testing.assert_allclose(rig.llm.logits(tokens), whole.llm.logits(tokens), atol=1e-3)
    np.testing.assert_allclose(
        rig.llm.draft_logits(tokens, 2), whole.llm.draft_logits(tokens, 2), atol=1e-3
    )
    last = jax.tree.map(lambda x: x.addressable_shards[-1].data, rig.runner.weights)
    assert size_in_bytes(last) == rig.runner.capacity.footprint.weight_bytes
    assert size_in_bytes(last) < size_in_bytes(whole.runner.weights) * (1 / devices + 0.1)


@slow
def test_the_promise_holds_on_a_mesh_through_preemption_with_no_new_compilation(checkpoint):
    rig = Rig(checkpoint("broad"), tensor_parallel_size=4, max_num_seqs=3)
    jobs = [job(60, max_tokens=70, top_p=0.9), job(62, temperature=0), job(3, prompt_logprobs=1)]
    rig.begin(jobs)
    with rig.decoding_padded_to(3), rig.prefill_padded_to(2):
        rig.check(jobs, varied(3), k=3, slots=3, pages=3, blocks=2)
        assert rig.preemptions
        with compilations() as events:
            rig.check(jobs[::-1], k=3, slots=3, pages=3, blocks=2)
    assert not events


def test_devices_are_summed_in_their_order_and_never_by_an_all_reduce(checkpoint):
    runner = Rig(checkpoint("qwen3_5_moe"), tensor_parallel_size=2).runner
    batch = runner.decode_batch([], 2, {}, 2)
    text = str(jitted.decode.trace(runner.setup, runner.weights, runner.state, batch).jaxpr)
    assert "all_gather" in text
    assert "psum" not in text


def test_many_tokens_are_exchanged_and_get_the_bits_of_a_few():
    mesh = jax.make_mesh((4,), (AXIS,), axis_types=(jax.sharding.AxisType.Auto,))
    summed = jax.shard_map(
        lambda x: Collectives(sharded=True).sum(x[0]),
        mesh=mesh,
        in_specs=jax.P(AXIS),
        out_specs=jax.P(),
        check_vma=False,
    )
    x = np.random.default_rng(0).standard_normal((4, 64, 24), np.float32)
    for some, exchanged in ((x, True), (x[:, :3], False)):
        assert ("all_to_all" in str(jax.make_jaxpr(summed)(some))) == exchanged
        np.testing.assert_array_equal(jax.jit(summed)(some), some[0] + some[1] + some[2] + some[3])


@pytest.mark.parametrize(
    ("size", "message"),
    [(3, "must be 1, 2, 4 or 8"), (4, "does not divide linear_num_key_heads=2")],
)
def test_a_size_that_cannot_work_is_refused(checkpoint, size, message):
    with pytest.raises(ValueError, match=message):
        LLM(checkpoint("qwen3_next"), tensor_parallel_size=size)


def test_too_few_devices_are_named(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    with pytest.raises(ValueError, match=r"JAX sees 1 device.*JAX_NUM_CPU_DEVICES=2"):
        LLM(tensor_parallel_size=2)
