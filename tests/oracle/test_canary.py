"""The canary, and the verdicts on what real engines made of it. The replies' README names them."""

import gguf
import numpy as np
import pytest

from mtp_jax import LLM, verify
from mtp_jax.checkpoint.canary import GGUF_FILE, write_canary
from mtp_jax.checkpoint.contents import list_tensors
from mtp_jax.checkpoint.folder import read_config
from mtp_jax.errors import InputError
from mtp_jax.oracle.scoring.rescore import rescore, work
from mtp_jax.oracle.sweep.analysis import our_acceptance
from mtp_jax.oracle.verify import Oracle, examine
from testkit import DATA
from testkit.gguf_models import rewrite

pytestmark = pytest.mark.xdist_group("canary")


def replies(name):
    return DATA / "replies" / f"canary-{name}.jsonl"


def causes(report):
    return [(one["cause"], one["confidence"]) for one in report["diagnosis"]]


@pytest.fixture(scope="module")
def canary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("canary")
    write_canary(folder)
    return folder


@pytest.fixture(scope="module")
def q8_0(canary, tmp_path_factory):
    """The weights that llama-quantize makes."""
    kind = gguf.GGMLQuantizationType
    tensors = {
        one.name: (gguf.quantize(gguf.dequantize(one.data, kind.BF16), kind.Q8_0), "Q8_0")
        for one in gguf.GGUFReader(canary / GGUF_FILE).tensors
        if one.tensor_type == kind.BF16
    }
    file = tmp_path_factory.mktemp("quantised") / "canary-Q8_0.gguf"
    return rewrite(canary / GGUF_FILE, file, tensors=tensors)


def test_the_command_writes_a_small_model_in_the_shapes_that_engines_need(run, tmp_path):
    assert run("canary", "-o", tmp_path)[0] == 0
    assert max(file.stat().st_size for file in tmp_path.iterdir()) < 10**7
    config = read_config(tmp_path)
    assert (config.key_dim, config.value_dim, config.has_head) == (128, 128, True)
    assert config.key_heads != config.value_heads
    matrices = [x.shape for x in list_tensors(tmp_path).values() if len(x.shape) == 2]
    assert {inputs % 256 for _, inputs in matrices} == {0}
    # With these keys, vLLM 0.32's drafter crashes on a model that has no vision tower.
    assert "mrope" not in (tmp_path / "config.json").read_text()
    code, _, error = run("canary", "-o", tmp_path)
    assert (code, str(tmp_path) in error) == (2, True)


def test_quantised_activations_need_a_quantised_model(canary, q8_0):
    assert Oracle({"model": q8_0}, "auto", {}).precision.dtype == "int8"
    with pytest.raises(InputError, match="this model has none"):
        Oracle({"model": canary}, "int8", {})
    with pytest.raises(InputError, match="q4_0"):
        Oracle({"model": q8_0, "kv_cache_dtype": "q3"}, "auto", {})


@pytest.mark.thorough
def test_its_two_forms_agree(canary):
    tokens = list(range(3, 60))
    both = [LLM(model, dtype="float32").logits(tokens) for model in (canary, canary / GGUF_FILE)]
    np.testing.assert_allclose(*both, atol=1e-4)


@pytest.mark.slow
def test_vllms_bad_redraws_are_named_and_its_greedy_drafts_are_mostly_right(canary):
    oracle = Oracle({"model": canary}, "auto", {})
    judgement, report = examine(oracle, replies("vllm-mtp"), None, None, may_be_plain=False)
    assert causes(report) == [("bad_redraw", "likely")]
    assert all((x.verdict == "corrupted") != x.output.greedy for x in judgement.results)
    greedy = [one.output for one in judgement.results if one.output.greedy]
    assert our_acceptance(oracle.scorer(greedy), greedy, 1).per_step > 0.6


@pytest.mark.slow
def test_progress_moves_within_a_prompt(canary):
    oracle = Oracle({"model": canary}, "auto", {})
    outputs, _ = oracle.reader.outputs([("", {"prompt_token_ids": [5] * 400, "token_ids": [6]})])
    steps = []
    list(rescore(oracle.scorer(outputs), outputs, oracle.precision, steps.append))
    assert (sum(steps), max(steps)) == (work(outputs), 64)


@pytest.mark.slow
def test_llama_cpps_real_fault_is_not_blamed_on_the_user_or_the_sampler(canary):
    report = verify(replies("llama.cpp-9222"), canary, engine_dtype="float32")
    assert report["verdict"] == "corrupted"
    assert {cause for cause, _ in causes(report)} <= {"stale_state", "swapped_requests"}


@pytest.mark.slow
def test_llama_cpp_on_its_own_quantised_file_needs_no_baseline_and_its_seeds_are_replayed(q8_0):
    report = verify(replies("llama.cpp-Q8_0"), q8_0, kv_cache_dtype="q8_0")
    assert (report["verdict"], report["engine_dtype"]) == ("noise", "int8")
    assert report["seeds"] == [{"sequences": 14, "replayed_as": "llama.cpp"}]


@pytest.mark.slow
def test_a_quantised_kv_cache_passes_if_it_is_stated_and_is_never_convicted(q8_0):
    file = replies("llama.cpp-Q8_0-q4_0")
    assert verify(file, q8_0, kv_cache_dtype="q4_0")["verdict"] == "noise"
    report = verify(file, q8_0)
    assert (report["verdict"], "--kv-cache-dtype" in report["summary"]) == ("inconclusive", True)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["rejected_drafts", "wrong_logprobs", "leftover_state"])
def test_a_fault_that_was_patched_into_llama_cpp_is_convicted_and_named(canary, fault):
    report = verify(replies(f"planted-{fault}"), canary / GGUF_FILE)
    assert (report["verdict"], causes(report)[0][0]) == ("corrupted", fault)
