"""`verify` follows each engine's conventions, or says what it does not know.

llama.cpp's replies are real. The others are written here in the formats that their sources give.
"""

import json
from dataclasses import replace

import numpy as np
import pytest

from mtp_jax import verify
from mtp_jax.engine.options import Options
from mtp_jax.oracle.inputs.files import read_records
from mtp_jax.oracle.inputs.outputs import Reader
from mtp_jax.oracle.verify import Oracle
from testkit import DATA
from testkit.faults import generated
from testkit.judging import (
    GREEDY,
    PROMPTS,
    ROW,
    SCORES,
    WIDE,
    lines,
    reply,
    stream,
    verdicts,
    without,
)
from testkit.tiny import END_OF_TEXT, TURN_END

REPLIES = DATA / "replies"
HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "lock", "parameters": {}}}


def engines(report):
    return [(one["engine"], one["source"]) for one in report["engines"]]


def vllm_chat(**usage):
    choice = {"message": {"content": "a"}, "token_ids": [3, 4], "stop_reason": None}
    return reply(**choice) | {"system_fingerprint": "vllm-0.36.0-cc0bafec", "usage": usage}


def sglang(ids, count, **meta_info):
    return {"text": "?", "output_ids": ids, "meta_info": {"completion_tokens": count} | meta_info}


@pytest.mark.slow
def test_real_replies_of_llama_cpp_are_exact_even_if_nothing_names_it():
    files = [REPLIES / "llama.cpp.jsonl", REPLIES / "llama.cpp.sse"]
    records = [record for file in files for record in read_records(file)]
    report = verify([record for _, record in records], engine_dtype="float32")
    assert (verdicts(report), engines(report)) == (["exact"] * 8, [("llama.cpp", "row")])
    assert [one["tokens"] for one in report["sequences"][-2:]] == [3, 5]

    # These are rows as a sweep of release 0.1.0 saved them.
    (banned, hot, *_), _ = Reader(Options(), {}).outputs(records)
    for output, stated in (banned, ["ignore_eos"]), (hot, ["top_k", "top_p", "min_p"]):
        row = {name: getattr(output.params, name) for name in ["temperature", *stated]}
        row |= {"prompt_token_ids": output.prompt, "token_ids": output.tokens}
        report = verify([row | {"logprobs": output.logprobs}], engine_dtype="float32")
        assert (report["verdict"], engines(report)) == ("exact", [("llama.cpp", "best fit")])
        as_vllm = verify([row], engine_dtype="float32", engine="vllm")
        assert (as_vllm["verdict"], engines(as_vllm)) == ("corrupted", [("vllm", "flags")])


@pytest.mark.parametrize(
    "field",
    [
        {"tool_choice": {"type": "allowed_tools"}, "tools": [TOOL]},
        {"max_thinking_tokens": 0},
        {"reasoning_effort": "low"},
        {"response_format": {"type": "structural_tag"}},
        {"extra_body": {"ebnf": 'root ::= "a"'}},
        {"logit_bias": [["Hello", 1]]},
        {"mirostat": 2},
        {"a_field_of_next_year": False},
    ],
    ids=str,
)
def test_a_field_that_is_not_modelled_makes_its_row_inconclusive(judge, field):
    report = judge([{"request": {"messages": HELLO} | field, "response": vllm_chat()}])
    (found,) = report["sequences"]
    assert (report["verdict"], found["verdict"]) == ("inconclusive", "inconclusive")
    assert next(iter(field.get("extra_body", field))) in found["reason"]


def test_harmless_and_idle_fields_change_nothing(read):
    idle = {
        "tool_choice": "auto",
        "tools": [TOOL],
        "response_format": {"type": "text"},
        "echo": False,
    }
    harmless = {"seed": 1, "user": "a", "return_token_ids": True, "best_of": 1, "whatever": None}
    request = {"messages": HELLO, "reasoning_effort": "low"} | idle | harmless
    response = vllm_chat() | {"prompt_token_ids": [1, 2]}  # So the effort cannot matter.
    (output,) = read(lines({"request": request, "response": response, "label": "mine"}))
    assert (output.unknown, output.engine.name) == (None, "vllm")


def test_a_rows_own_columns_are_labels_unless_they_name_a_feature(judge):
    report = judge([ROW | {"category": "math"}, ROW | {"dry_multiplier": 1}])
    assert "taken to be labels: category." in report["warnings"][0]
    assert ["dry_multiplier" in one["reason"] for one in report["sequences"]] == [False, True]


def test_our_prompt_must_have_as_many_tokens_as_the_engine_counted(read, reader):
    count = len(reader.prompt({"messages": HELLO}))
    asked = {"request": {"messages": HELLO}}
    records = [asked | {"response": vllm_chat(prompt_tokens=x)} for x in (count, None, count + 9)]
    same, uncounted, longer = read(lines(*records))
    assert (same.prompt_confirmed, uncounted.prompt_confirmed, same.unknown) == (True, False, None)
    assert f"counted {count + 9} tokens in the prompt, and ours has {count}" in longer.unknown


@pytest.mark.parametrize(
    ("response", "flag", "engine", "expected"),
    [
        (vllm_chat(), "llama.cpp", "vllm", (0.7, 50, 1, 0)),
        (reply(token_ids=[3]), "vllm-offline", "vllm-offline", (1, 0, 1, 0)),
        (sglang([3], 1), None, "sglang", (1, 0, 1, 0)),
        (reply(token_ids=[3], text="", matched_stop=None), None, "sglang", (1, 0, 1, 0)),
        (reply(response_token_ids=[3], message={}), None, "sglang-chat", (0.7, 50, 1, 0)),
        (reply(token_ids=[3]) | {"timings": {}}, None, "llama.cpp", (0.7, 50, 0.95, 0.05)),
        (reply(token_ids=[3]), None, "unknown", (0.7, 50, 1, 0)),
    ],
)
def test_each_engine_has_its_own_defaults(speaker, response, flag, engine, expected):
    record = {"request": {"prompt": [1], "input_ids": [1]}, "response": response}
    (output,), _ = Reader(Options(speaker.folder), {}, engine=flag).outputs([("", record)])
    params = output.params
    assert output.engine.name == engine
    assert (params.temperature, params.top_k, params.top_p, params.min_p) == expected


def test_a_field_that_its_engine_ignores_is_ignored(read):
    request = {"prompt": [1], "repetition_penalty": 2, "repeat_penalty": 3}
    replies = vllm_chat(), reply(token_ids=[3]) | {"timings": {}}
    outputs = read(lines(*({"request": request, "response": one} for one in replies)))
    assert [output.params.repetition_penalty for output in outputs] == [2, 3]


def test_an_unnamed_engine_may_have_used_no_filters(speaker):
    speaker.reset(k=2, blocks=8)
    with speaker.runner.padded():
        rows = generated(speaker.llm, PROMPTS, replace(WIDE, temperature=3, top_k=0))
    report = verify(without(rows, "top_k"), speaker.folder, engine_dtype="float32", **speaker.sizes)
    assert (report["verdict"], engines(report)) == ("exact", [("vllm-offline", "best fit")])


def test_sglangs_ids_may_begin_with_the_prompt_and_its_streams_may_be_incremental(read):
    triples = [[score, token, None] for score, token in zip(SCORES, [3, 4], strict=True)]
    asked = {"input_token_logprobs": [[None, 1, None], [-3, 2, None]], "prompt_tokens": 2}
    first = sglang([1, 2, 3], 1, output_token_logprobs=triples[:1], **asked)
    whole = sglang([1, 2, 3, 4], 2, output_token_logprobs=triples, **asked)
    for last in (whole, sglang([4], 2, output_token_logprobs=triples[1:])):
        (output,) = read(stream(first, last))
        assert (output.prompt, output.tokens, output.logprobs) == ([1, 2], [3, 4], SCORES)
    both = [sglang([1, 2, 3, 4], 2), sglang([5], 1)]
    outputs = read(lines({"request": {"input_ids": [[1, 2], [7]]}, "response": both}))
    assert [(one.prompt, one.tokens) for one in outputs] == [([1, 2], [3, 4]), ([7], [5])]


def test_sglangs_repetition_penalty_leaves_out_the_prompt(llm, judge):
    prompt = list(range(0, 256, 2))
    tokens = []
    for _ in range(12):
        logits = llm.logits(prompt + tokens)[-1]
        logits[tokens] = np.where(logits > 0, logits / 2, logits * 2)[tokens]
        tokens.append(int(logits.argmax()))
    params = {"temperature": 0, "repetition_penalty": 2, "ignore_eos": True}
    record = {"request": {"input_ids": prompt, "sampling_params": params}}
    assert judge([record | {"response": sglang(tokens, 12)}])["verdict"] == "exact"
    row = {"prompt_token_ids": prompt, "token_ids": tokens} | params
    assert engines(judge([row])) == [("sglang", "best fit")]
    assert judge([row], engine="vllm")["verdict"] != "exact"


def test_top_p_may_be_taken_over_the_whole_vocabulary_only_by_engines_that_do_so(llm, judge):
    """Here it then keeps all of the top three, where after top-k it would keep only one."""
    prompts = [prompt[:length] for prompt in PROMPTS for length in range(3, 9)]
    rows = generated(llm, prompts, replace(WIDE, temperature=2, top_k=3, max_tokens=60))
    rows = [row | {"top_p": 0.6} for row in without(rows, "logprobs")]
    assert judge(rows, engine="sglang")["verdict"] == "noise"


def test_padding_is_left_out_but_going_on_past_the_end_is_not(llm, judge):
    ends = {"logit_bias": {END_OF_TEXT: 4.0}, "ignore_eos": False}
    (row,) = generated(llm, PROMPTS[:1], replace(GREEDY, **ends))
    row |= ends
    assert row["token_ids"][-1] == END_OF_TEXT

    def followed_by(*more):
        return row | {"token_ids": [*row["token_ids"], *more], "logprobs": None}

    padded = followed_by(END_OF_TEXT, END_OF_TEXT)
    on_the_left = padded | {"prompt_token_ids": [END_OF_TEXT] * 30 + PROMPTS[0]}
    masked = on_the_left | {"attention_mask": [0] * 30 + [1] * 65}
    report = judge([padded, masked, followed_by(END_OF_TEXT, 9), padded | {"engine": "vllm"}])
    assert verdicts(report) == ["exact", "exact", "corrupted", "corrupted"]
    assert "Padding after the end token was left out of 2 outputs" in report["warnings"][0]
    assert judge([on_the_left], engine="transformers")["verdict"] == "exact"


def test_the_ids_of_a_step_may_go_past_a_stop_string(llm, judge):
    (row,) = without(generated(llm, PROMPTS[:1], GREEDY), "logprobs")
    at = next(at for at, token in enumerate(row["token_ids"]) if 100 < token < 120)
    row["stop"] = chr(row["token_ids"][at])
    rows = [row | {"token_ids": row["token_ids"][: at + 1 + more]} for more in (3, 16)]
    assert verdicts(judge(rows)) == ["exact", "corrupted"]


@pytest.mark.parametrize(
    ("kind", "options", "dtype", "expected"),
    [
        ("qwen3_next", {}, "auto", ("bfloat16", "auto")),
        ("qwen3_next.fp8", {}, "auto", ("fp8", "auto")),
        ("qwen3_next.fp8", {"kv_cache_dtype": "fp8"}, "bfloat16", ("bfloat16", "fp8")),
    ],
)
def test_the_precision_follows_the_checkpoint(checkpoint, kind, options, dtype, expected):
    oracle = Oracle({"model": checkpoint(kind)} | options, dtype, {})
    assert (oracle.precision[:2], oracle.options.kv_cache_dtype) == (expected, "auto")


def test_a_checkpoint_may_ask_for_an_fp8_kv_cache(checkpoint, tmp_path):
    config = json.loads((checkpoint("qwen3_next") / "config.json").read_text())
    asks = {"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": asks}))
    assert Oracle({"model": tmp_path}, "auto", {}).precision[:2] == ("fp4", "fp8")


def test_an_engine_may_go_on_past_an_end_token_that_it_does_not_have(llm, judge):
    """The tiny config names only <|endoftext|>, as Qwen3.5-0.8B's does."""
    bias = {"logit_bias": {TURN_END: 100.0}, "repetition_penalty": 1000}
    (row,) = generated(llm, PROMPTS[:1], replace(GREEDY, max_tokens=4, **bias))
    row |= bias | {"ignore_eos": False}
    names = "transformers", "mtp-jax", None
    found = [judge([row], engine=name)["verdict"] for name in names]
    assert found == ["exact", "corrupted", "inconclusive"]
    assert judge([row | {"min_tokens": 4}], engine="transformers")["verdict"] == "exact"


def test_a_reply_that_hides_its_reasoning_is_not_judged(read):
    def unknown(text, count, **asked):
        answer = reply(message={"content": text}) | {"usage": {"completion_tokens": count}}
        (output,) = read(lines({"request": {"messages": HELLO, **asked}, "response": answer}))
        return output.unknown or ""

    assert unknown("An answer.", 11) == ""
    assert "counted 90 tokens, and its text has 10" in unknown("An answer.", 90)
    assert "include_reasoning is false" in unknown("An answer.", 11, include_reasoning=False)
    assert unknown("!" * 30, 90) == ""  # A run of one token may be read as fewer.


def test_a_prompt_with_tool_results_in_another_order_must_come_from_the_engine(read):
    calls = [{"id": one, "function": {"name": "f"}} for one in "ab"]

    def unknown(order):
        results = [{"role": "tool", "tool_call_id": one, "content": one} for one in order]
        messages = [*HELLO, {"role": "assistant", "tool_calls": calls}, *results]
        return read(lines({"messages": messages, "token_ids": [3]}))[0].unknown

    assert (unknown("ab"), "not in the calls' order" in unknown("ba")) == (None, True)
