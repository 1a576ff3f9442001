"""An engine that ran quantised weights is not convicted for them, and its faults still are."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest

from mtp_jax import LLM, verify
from mtp_jax.checkpoint.folder import demo_folder, read_config
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.checkpoint.save import save_weights
from mtp_jax.oracle.inputs.outputs import Output
from mtp_jax.oracle.scoring.evidence import Evidence
from mtp_jax.oracle.scoring.rescore import ScoredOutput
from mtp_jax.oracle.verdict.coarser_weights import USUAL_LIMIT, coarsest_scale
from mtp_jax.oracle.verify import Oracle
from mtp_jax.quant import dequantize
from testkit import DATA
from testkit.faults import corrupted, generated
from testkit.judging import GREEDY, verdicts, without
from testkit.quantised_models import CONFIG, original, write_quantised
from testkit.tiny import write_checkpoint

pytestmark = pytest.mark.xdist_group("demo")
REPLIES = DATA / "replies"
SHORT = replace(GREEDY, max_tokens=48)


def replies(name):
    return list(map(json.loads, (REPLIES / name).read_text().splitlines()))


def entries(record):
    return record["response"]["choices"][0]["logprobs"]["content"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_llama_cpp_on_a_quantised_file_is_inconclusive_and_is_told_what_to_supply(dtype):
    report = verify(replies("llama.cpp-Q4_K_M.jsonl"), engine_dtype=dtype)
    assert (report["verdict"], "corrupted" in verdicts(report)) == ("inconclusive", False)
    assert "--baseline" in report["summary"]
    assert [cause["cause"] for cause in report["diagnosis"]] == ["weights"]


@pytest.mark.slow
def test_a_fault_of_that_engine_is_convicted_in_its_own_reply_alone():
    records = replies("llama.cpp-Q4_K_M.jsonl")
    for entry, other in zip(entries(records[0])[20:], entries(records[1])[::-1], strict=False):
        entry["id"] = other["id"]
    report = verify(records)
    assert (report["verdict"], verdicts(report).count("corrupted")) == ("corrupted", 1)
    assert 20 <= report["sequences"][0]["first_bad_token"] < 24


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_a_fault_of_that_size_is_convicted_where_other_tokens_show_the_weights_to_be_ours(dtype):
    (record,) = [one for one in replies("llama.cpp.jsonl") if one["id"] == "banned end tokens"]
    for entry in record["response"]["completion_probabilities"][24:]:
        entry["logprob"] *= 3
    assert verify([record], engine_dtype=dtype)["verdict"] == "corrupted"


@pytest.fixture(scope="module")
def prompts():
    llm = LLM(max_model_len=256)
    chats = [[{"role": "user", "content": f"Write {x}."}] for x in ("close", "read", "get", "run")]
    return [llm.chat_prompt(chat)["prompt_token_ids"] for chat in chats]


@pytest.mark.slow
def test_a_planted_fault_is_convicted_though_nothing_vouches_for_the_weights(prompts, padded):
    llm = LLM(num_speculative_tokens=2, max_num_seqs=8, max_model_len=512)
    rows = corrupted(llm, "conv_off_by_one", prompts, SHORT, onset=20)
    assert verify([*rows, *generated(llm, prompts, SHORT)])["verdict"] == "corrupted"


@pytest.mark.slow
@pytest.mark.parametrize("logprobs", [True, False])
def test_activations_in_four_bits_are_not_convicted(prompts, logprobs):
    from testkit.transformers_engine import Transformers

    engine = Transformers(demo_folder(), "fp4")
    rows = [
        row for one in prompts for row in engine.generated([one], replace(SHORT, max_tokens=96))
    ]
    report = verify(rows if logprobs else without(rows, "logprobs"))
    assert report["verdict"] in (["inconclusive"] if logprobs else ["inconclusive", "noise"])


@pytest.mark.thorough
def test_declared_activations_in_four_bits_are_imitated(tmp_path):
    from testkit.transformers_engine import Transformers

    quantised = write_quantised(tmp_path / "quantised", "modelopt-nvfp4")
    checkpoint = Checkpoint.check(quantised, read_config(quantised), "float32")
    weights = {path: jax.jit(dequantize)(x) for path, x in checkpoint.weights(None)}
    plain = write_checkpoint(tmp_path / "plain", CONFIG, original())
    save_weights(plain, read_config(plain), weights)
    engine = Transformers(plain, "nvfp4")
    rows = engine.generated([[3 + at, 4, 5 + at] for at in range(12)], SHORT)
    judgement = judged(rows, quantised, "auto")
    assert "corrupted" not in {one.verdict for one in judgement.results}
    assert (judgement.doubt, judgement.pooled) == (None, None)
    ratios = np.concatenate([one.scored.margin / one.scored.noise for one in judgement.results])
    assert 0.05 < np.median(ratios) < 0.5
    assert judged(rows, quantised, "bfloat16").doubt


def judged(rows, model, dtype):
    oracle = Oracle({"model": model}, dtype, {})
    return oracle.judge(oracle.reader.outputs(("", row) for row in rows)[0])


def declared(folder, in_config=None, beside=None):
    config = json.loads((demo_folder() / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": in_config}))
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": beside}))
    precision, quantises_activations, _ = Oracle({"model": folder}, "auto", {}).declared
    return str(precision), quantises_activations


def test_what_a_checkpoint_asks_of_engines_is_read_from_both_of_its_files(tmp_path):
    modelopt = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
    assert declared(tmp_path, modelopt) == ("bfloat16", False)
    cache = {"kv_cache_quant_algo": "FP8"}
    assert declared(tmp_path, modelopt, cache) == ("bfloat16 (with an FP8 KV cache)", False)
    assert declared(tmp_path, None, {"quant_algo": "FP8"}) == ("fp8", False)
    by_layer = {"quantized_layers": {"lm_head": {"quant_algo": "NVFP4"}}}
    assert declared(tmp_path, modelopt, by_layer) == ("fp4", True)
    group = {"input_activations": {"num_bits": 4, "type": "float"}}
    assert declared(tmp_path, modelopt | {"config_groups": {"0": group}}) == ("fp4", True)


def greedy_output(rng, error, *, logprobs, length=2000):
    """An output whose simulated noise is 1, and whose logits are off by about `error`."""
    lead = rng.uniform(0, 2, length)
    shifted = lead + rng.normal(0, error, length)
    truth = -np.logaddexp(0, -lead)
    values = dict.fromkeys(Evidence.__dataclass_fields__, np.zeros(length))
    values |= {
        "noise": np.ones((length, 2)),
        "raw_logprob": truth,
        "scaled_logprob": truth,
        "processed_logprob_bounds": np.stack([truth] * 2, 1),
        "is_judged": np.ones(length, bool),
        "token_margin": lead * (shifted < 0),
        "lead": lead,
    }
    reported = (-np.logaddexp(0, -shifted)).tolist() if logprobs else None
    output = Output(0, [0], list(range(length)), GREEDY, logprobs=reported)
    return ScoredOutput(output, Evidence(**values), 0)


def test_the_tokens_that_fit_best_limit_how_coarse_the_weights_can_be():
    rng = np.random.default_rng(0)
    four_bits, eight_bits, exact = (greedy_output(rng, x, logprobs=True) for x in (0.15, 0.01, 0))
    assert 1 < coarsest_scale([four_bits]) < 2
    assert 4 < coarsest_scale([greedy_output(rng, 0.6, logprobs=True)]) < 8
    assert 1 / 16 < coarsest_scale([eight_bits]) < 1 / 8
    assert coarsest_scale([four_bits, exact]) == 0
    short = greedy_output(rng, 0, logprobs=True, length=1)
    assert coarsest_scale([short] * 100) == USUAL_LIMIT  # Repeats are no new evidence.


def test_without_log_probabilities_near_ties_that_all_went_our_way_limit_it():
    rng = np.random.default_rng(0)
    quantised, exact = (greedy_output(rng, x, logprobs=False, length=40_000) for x in (0.15, 0))
    assert coarsest_scale([exact]) < 0.1 < 1 < coarsest_scale([quantised])
