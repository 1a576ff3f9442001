"""An engine's routed experts are read, followed and judged."""

import base64
from dataclasses import replace

import numpy as np
import pytest

from mtp_jax.errors import InputError
from mtp_jax.oracle.inputs.routes import experts_per_token
from mtp_jax.oracle.verify import Oracle
from testkit.judging import GREEDY, ROW, as_npy, lines, reply, verdicts, without
from testkit.rig import job


@pytest.fixture
def routes(reader):
    shape = 3, reader.config.num_layers, experts_per_token(reader.config)
    return np.broadcast_to(np.arange(shape[2], dtype="<i4") + 1, shape)


def test_each_engines_form_is_read(read, routes):
    bare = base64.b64encode(routes.tobytes()).decode()
    records = [
        ROW | {"routed_experts": routes.tolist()},
        reply(**ROW, routed_experts=as_npy(routes.astype("u1"))),
        reply(**ROW) | {"sglext": {"routed_experts": bare}},
        {"prompt_token_ids": [1, 2], "output_ids": [3, 4], "meta_info": {"routed_experts": bare}},
    ]
    for output in read(lines(*records)):
        np.testing.assert_array_equal(output.routes, routes)
        assert output.is_wholly_routed


def test_routes_that_start_late_are_placed_and_those_of_another_length_are_not_used(read, routes):
    late = ROW | {"routed_experts": as_npy(routes[1:])}
    placed, unplaced = read(lines(late | {"routed_experts_prompt_start": 1}, late))
    assert (placed.routes[:, 0, 0].tolist(), placed.is_wholly_routed) == ([-1, 1, 1], False)
    assert unplaced.routes is None


def test_bad_routes_are_refused(read, routes):
    for bad in ("not base64!", "AAAA", as_npy(routes * 999), as_npy(routes[:, 1:]), [[1], []], 7):
        with pytest.raises(InputError, match="routed_experts"):
            read(lines(ROW | {"routed_experts": bad}))
    with pytest.raises(InputError, match="routed_experts"):
        read(lines(ROW | {"routed_experts": as_npy(routes.astype(object))}))


@pytest.mark.slow
def test_following_the_routes_narrows_the_tolerance_and_a_wrong_router_is_found(rig, judge):
    from testkit.transformers_engine import Transformers

    engine = Transformers(rig.folder, "bfloat16")
    work = [job(8, salt).prompt for salt in range(8)], replace(GREEDY, max_tokens=56)
    rows = engine.with_routes(engine.generated(*work))
    oracle = Oracle({"model": rig.folder} | rig.sizes, "bfloat16", {})
    limits = []
    for given in (rows, without(rows, "routed_experts")):
        judgement = oracle.judge(oracle.reader.outputs(("", row) for row in given)[0])
        assert judgement.verdict == "noise"
        limits.append(np.median([one.tolerance.hard for one in judgement.results]))
    assert limits[0] < limits[1] / 4

    def with_the_worst_expert(router, inputs, result):
        logits, weights, chosen = result
        if len(logits) == len(rows):  # Only in decode.
            chosen[:, -1] = logits.argmin(1)
            weights = logits.gather(1, chosen).float().softmax(1).to(weights.dtype)
        return logits, weights, chosen

    engine.model.model.layers[-1].mlp.gate.register_forward_hook(with_the_worst_expert)
    # By tokens alone, a quantised router could not be ruled out.
    report = judge(engine.with_routes(engine.generated(*work)), "bfloat16")
    assert verdicts(report) == ["corrupted"] * 8
    assert all(1 <= one["first_bad_token"] <= 3 for one in report["sequences"])
    assert report["diagnosis"][0]["cause"] == "faulty_router"
