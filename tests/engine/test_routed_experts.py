"""`enable_return_routed_experts`: the same experts however a request came to be computed."""

import base64
import io
from dataclasses import replace

import jax
import numpy as np
import pytest

from mtp_jax import LLM, InputError, load_model
from testkit.rig import Rig, job, varied
from testkit.serving import COMPLETIONS, Served

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("routes")]


@pytest.fixture(scope="module")
def routing(checkpoint):
    rig = Rig(checkpoint("deep"), dtype="float32", enable_return_routed_experts=True)
    with rig.runner.padded(rows=4, blocks=2):
        yield rig


def test_they_are_those_of_the_flax_model(routing):
    one = job(70)
    (out,) = routing.reference(one).outputs
    read = one.prompt + out.token_ids[:-1]
    expected = jax.jit(lambda x: x.activations(read).routed_experts)(load_model(routing.folder))
    assert out.routed_experts.dtype == np.uint8
    assert out.routed_experts.tolist() == expected.tolist()
    (later,) = routing.reference(one.having(routed_experts_prompt_start=70)).outputs
    assert later.routed_experts.tolist() == expected[70:].tolist()


@pytest.mark.parametrize("right", [None, varied(2)], ids=["running ahead", "with rejections"])
def test_drafts_the_prefix_cache_and_preemption_leave_them_alone(routing, right):
    first = job(100, max_tokens=70)
    jobs = [
        first,
        replace(first, prompt=first.prompt[:90]),
        job(60, max_tokens=80),
        job(5, max_tokens=1),
    ]
    # One that ends on a stop token does so while its next step is in flight.
    stop = routing.reference(jobs[2]).outputs[0].token_ids[66]
    jobs[2] = jobs[2].having(stop_token_ids=[stop])
    outputs = routing.check(jobs, right, k=2, slots=4, pages=5, blocks=2, snapshots=4)
    assert routing.preemptions
    assert routing.latest["1"].num_cached_tokens
    for one, out in zip(jobs, outputs, strict=True):
        assert (
            out.routed_experts.tolist() == routing.reference(one).outputs[0].routed_experts.tolist()
        )


def test_the_server_sends_them_as_vllm_does(routing):
    one = job(9, temperature=0)
    expected = routing.reference(one).outputs[0].routed_experts
    body = {"prompt": one.prompt, "temperature": 0, "max_tokens": 12, "ignore_eos": True}
    with Served(routing) as served:
        whole = served.ask(COMPLETIONS, **body)
        chunks = served.ask(COMPLETIONS, **body, routed_experts_prompt_start=4, stream=True)
        refused = served.post(COMPLETIONS, json=body | {"routed_experts_prompt_start": 10})
    for reply, start in ((whole, 0), (chunks[-1], 4)):
        sent = np.load(io.BytesIO(base64.b64decode(reply["choices"][0]["routed_experts"])))
        assert sent.tolist() == expected[start:].tolist()
    assert refused.status_code == 400


def test_a_dense_model_has_none_to_return(checkpoint):
    with pytest.raises(InputError, match="has experts"):
        LLM(checkpoint("qwen3_5"), enable_return_routed_experts=True)


def test_their_start_is_refused_if_they_are_not_returned(rig):
    with pytest.raises(InputError, match="needs enable_return_routed_experts"):
        rig.reference(job(9).having(routed_experts_prompt_start=4))
