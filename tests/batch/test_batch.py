"""`mtp-jax batch`: what it writes, and that only its input and settings decide that."""

import json
import sys
from unittest.mock import Mock

import pandas
import pytest

from mtp_jax import SamplingParams, verify
from mtp_jax.batch import tasks
from mtp_jax.batch.results import json_lines
from mtp_jax.engine.runner import Runner
from testkit.serving import CHAT, COMPLETIONS, HELLO, SPEECH

pytestmark = pytest.mark.usefixtures("padded")


@pytest.fixture
def batch(speaker, run, tmp_path):
    """From rows and flags to the exit code, the output's rows, and what was said."""

    def call(rows, *flags, name="out"):
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        code, out, err = run(
            "batch", tmp_path / "in.jsonl", "-o", tmp_path / name, *speaker.flags, *flags
        )
        assert out == ""
        text = (tmp_path / name).read_text() if (tmp_path / name).exists() else ""
        return code, list(map(json.loads, text.splitlines())), err

    speaker.reset(k=2, blocks=8)
    return call


def test_each_sample_is_what_the_library_gives_and_verify_reads_it(batch, speaker, tmp_path):
    theirs = {"text": "mine", "input_text": 1, "choices": ["x"], "response": {"error": 1}}
    rows = [
        {"id": "long", "prompt": "abc", "max_tokens": 40, "n": 2, **theirs},
        {"prompt": "abc", "sampling_params": {"temperature": 1.5, "stop": "q"}},
        {"messages": HELLO, "seed": 5, "prompt_logprobs": 1, "logprobs": 2},
        {"prompt_token_ids": [1, 2], "temperature": 0, "logit_bias": {"9": float("-inf")}},
        {"question_id": 81, "category": "writing", "turns": ["a", "b"]},
    ]
    code, out, err = batch(rows, "--max-tokens", 6, "--logprobs", 0, "--ignore-eos")
    assert (code, "5 of 5 rows" in err, "drafts accepted" in err) == (0, True, True)
    assert [(x["id"], x["sample_index"]) for x in out] == [
        *[("long", 0), ("long", 1)],
        *[(1, 0), (2, 0), (3, 0), (81, 0)],
    ]
    assert [len(x["token_ids"]) for x in out] == [40, 40, 6, 6, 6, 6]
    assert (out[0]["input_input_text"], out[0]["input_text"], out[3]["seed"]) == ("mine", 1, 5)
    assert [out[at]["sampling_params"]["temperature"] for at in (0, 2, 4)] == [0.7, 1.5, 0]
    assert [len(x) for x in out[3]["top_logprobs"]] == [2] * 6
    assert len(out[3]["prompt_logprobs"]) == len(out[3]["prompt_token_ids"])

    (second,) = out[5]["later_turns"]
    said = [("user", "a"), ("assistant", out[5]["text"].strip("\n")), ("user", "b")]
    chats = HELLO, [{"role": role, "content": text} for role, text in said]
    for row, chat in zip((out[3], second), chats, strict=True):
        assert row["prompt_token_ids"] == speaker.llm.chat_prompt(chat)["prompt_token_ids"]
    for row in [*out, out[5] | second]:
        params = SamplingParams(**row["sampling_params"], seed=row["seed"])
        (result,) = speaker.llm.generate({"prompt_token_ids": row["prompt_token_ids"]}, params)
        (one,) = result.outputs
        assert (row["text"], row["token_ids"]) == (one.text, one.token_ids)
        assert sum(row["logprobs"]) == one.cumulative_logprob
    report = verify(tmp_path / "out", speaker.folder, **speaker.sizes)
    assert [x["verdict"] for x in report["sequences"]] == ["exact"] * 7


def test_bad_rows_get_an_error_and_the_rest_go_on(batch):
    bad = {
        "not valid JSON": "{",
        "temperature": {"prompt": "a", "temperature": "hot"},
        "max_model_len": {"prompt": "z" * 400},
        "no parameter 'heat'": {"prompt": "a", "sampling_params": {"heat": 1}},
        "is empty": {"prompt": ""},
        "surrogate": {"prompt": "\ud800"},
        "a role": {"messages": ["a"]},
        "token id": {"prompt_token_ids": [999]},
    }
    bad["not valid JSON"] += '"prompt"'
    for _ in range(2):  # The second finds it done, and says the same.
        code, out, err = batch([{"prompt": "a"}, *bad.values(), {"prompt": "a"}], "--max-tokens", 9)
        assert (code, "8 rows failed" in err) == (1, True)
        assert [
            (x["line"], cause in x["error"]) for x, cause in zip(out[1:-1], bad, strict=True)
        ] == [(line, True) for line in range(2, 10)]
        assert out[0]["token_ids"] != out[-1]["token_ids"]


@pytest.mark.parametrize("error", [TypeError, ValueError, RecursionError])
@pytest.mark.parametrize(
    "place",
    [
        "mtp_jax.llm.LLM.chat_prompt",
        "mtp_jax.engine.engine.Engine.new_request",
        "mtp_jax.engine.request.Request.output",
    ],
)
@pytest.mark.parametrize(
    "row",
    [{"messages": HELLO}, {"custom_id": "a", "body": {"messages": HELLO}}],
    ids=["plain", "openai"],
)
def test_a_bug_ends_the_run_and_is_no_rows_error(batch, monkeypatch, row, place, error):
    monkeypatch.setattr(place, Mock(side_effect=error("planted")))
    code, out, err = batch([row], "--max-tokens", 1)
    assert (code, out) == (70, [])
    assert "Traceback" in err
    assert f"{error.__name__}: planted" in err


def test_a_row_that_is_nested_too_deeply_gets_an_error(batch):
    levels = 700 if sys.version_info < (3, 12) else 1200  # It can be read, but not written.
    deep = '{"prompt": "a", "note": ' + '{"a": ' * levels + "NaN" + "}" * (levels + 1)
    code, (bad, good), _ = batch([deep, {"prompt": "a"}], "--max-tokens", 1)
    assert (code, bad["error"], "error" in good) == (1, "it is nested too deeply", False)


def test_the_bytes_do_not_depend_on_the_schedule(batch, tmp_path, monkeypatch):
    rows = [
        {"prompt": "ab" * (70 * (at % 2) + 1), "max_tokens": 1 + at % 7 * 3} for at in range(40)
    ]
    batch(rows, "--logprobs", 1, name="usual")
    batch(rows, "--logprobs", 1, "--seed", 1, name="seeded")
    monkeypatch.setattr(tasks, "_MAX_HELD_BYTES", 0)
    batch(rows, "--logprobs", 1, "--num-speculative-tokens", 0, name="plain")
    usual, seeded, plain = ((tmp_path / x).read_bytes() for x in ("usual", "seeded", "plain"))
    assert plain == usual != seeded


def test_a_long_row_does_not_leave_slots_idle(batch, monkeypatch):
    sizes = []
    decode = Runner.decode_batch

    def counted(runner, sequences, *rest):
        sizes.append(len(sequences))
        return decode(runner, sequences, *rest)

    monkeypatch.setattr(Runner, "decode_batch", counted)
    rows = [{"prompt": "a", "max_tokens": 60}] + [{"prompt": "a", "max_tokens": 4}] * 150
    batch(rows, "--ignore-eos")
    assert min(sizes[2:25]) >= 8


def test_chat_flags_and_a_named_column(batch, speaker):
    flags = "--prompt-column", "ASK", "--system", "Be brief.", "--max-tokens", 1
    _, (row,), _ = batch([{"ask": "Hello", "prompt": "not this"}], *flags)
    chat = [{"role": "system", "content": "Be brief."}, *HELLO]
    assert row["prompt_token_ids"] == speaker.llm.chat_prompt(chat)["prompt_token_ids"]


def test_an_openai_batch_is_answered_as_the_server_answers(batch, served, tmp_path):
    asked = {"max_tokens": 9, "seed": 1, "return_token_ids": True, "n": 2}
    bodies = {
        CHAT: asked | {"messages": HELLO, "logprobs": True, "top_logprobs": 1},
        COMPLETIONS: asked | {"prompt": ["a", "b"], "logprobs": 1},
    }
    rows = [
        {"custom_id": url, "method": "POST", "url": url, "body": x} for url, x in bodies.items()
    ]
    unseeded = {"custom_id": "u", "url": CHAT, "body": {"model": "any", "messages": HELLO}}
    bad = {
        "cannot stream": unseeded | {"body": {"messages": HELLO, "stream": True}},
        "only a POST": unseeded | {"url": "/v1/embeddings"},
        "top_p": unseeded | {"body": {"messages": HELLO, "top_p": 2}},
        "is empty": unseeded | {"url": COMPLETIONS, "body": {"prompt": ""}},
        "not valid JSON": '{"custom_id"',
    }
    flags = "--max-tokens", 5
    code, out, _ = batch([*rows, unseeded, *bad.values()], *flags)
    for row, (url, body) in zip(out, bodies.items(), strict=False):
        assert (row["custom_id"], row["error"], row["response"]["status_code"]) == (url, None, 200)
        assert row["response"]["body"]["choices"] == served.ask(url, **body)["choices"]
    for line, (row, cause) in enumerate(zip(out[3:], bad, strict=True), 4):
        assert (row["error"]["line"], cause in row["error"]["message"]) == (line, True), row
    assert (code, out[2]["response"]["body"]["usage"]["completion_tokens"]) == (1, 5)
    unseeded["body"]["seed"] = -1  # That asks for no particular seed, so the row's own applies.
    assert batch([*rows, unseeded, *bad.values()], *flags, name="again")[1] == out


@pytest.mark.parametrize(
    ("flags", "name", "cause"),
    [
        (["--top-p", 0], "out", "top_p"),
        (["--replicas", 2], "out", "needs --ray"),
        (["--format", "xml"], "out", "format must be"),
        (["--prompt-column", "ask"], "out", "no column ask"),
        (["--model", "/nowhere"], "out", "not a folder"),
        ([], "out.gz", "plain JSON Lines"),
        ([], "no/out", "not a folder"),
        ([], "in.jsonl", "is the input"),
    ],
)
def test_a_mistake_is_one_line_and_code_2(batch, tmp_path, flags, name, cause):
    code, _, err = batch([{"prompt": "a"}], *flags, name=name)
    assert (code, cause in err, err.count("\n")) == (2, True, 1), err
    assert [file.name for file in tmp_path.iterdir()] == ["in.jsonl"]


def test_any_value_becomes_one_line_of_strict_json():
    line = json_lines([{"a": [float("nan"), b"\0", "é\u2028\x9b\ud800\n"], b"k": 1}]).decode()
    assert line == '{"a":[null,"AA==","é\\u2028\\u009b\\ud800\\n"],"aw==":1}\n'


@pytest.mark.parametrize("flag", ["--system", "--stop"])
def test_a_flag_that_is_not_utf8_is_refused_at_once(batch, flag):
    code, out, err = batch([{"prompt": "a"}], flag, "caf\udce9")
    assert (code, out, err) == (2, [], f"mtp-jax: error: {flag} is not UTF-8 text\n")


def test_a_body_that_json_could_not_hold_fails_only_its_row(speaker, run, tmp_path):
    extras = "1: 2", "'stop': b'x'", f"'seed': 0x{'f' * 4000}", "'max_tokens': 1"
    rows = [f"{at},,\"{{'prompt': 'a', {extra}}}\"" for at, extra in enumerate(extras)]
    (tmp_path / "in.csv").write_text("\n".join(["custom_id,text,body", *rows]))
    code, _, err = run("batch", tmp_path / "in.csv", "-o", tmp_path / "out", *speaker.flags)
    assert (code, "3 rows failed" in err) == (1, True)
    assert len((tmp_path / "out").read_text().splitlines()) == 4


def test_a_rows_limit_and_constraints_are_honoured_and_its_chat_is_parsed(batch, speaker, tmp_path):
    tools = [{"type": "function", "function": {"name": "now"}}]
    rows = [
        {"prompt": "a", "max_completion_tokens": 2, "ignore_eos": True},
        {"prompt": "a", "guided_choice": ["yes"]},
        {"prompt": "a", "sampling_params": {"structured_outputs": {"regex": "no"}, "top_k": 8.0}},
        {"prompt": "a", "response_format": {"type": "yaml"}},
        {
            "messages": HELLO,
            "tools": tools,
            "tool_choice": "required",
            "parallel_tool_calls": False,
        },
        {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": True}, **SPEECH},
    ]
    _, (short, yes, no, bad, call, thought), _ = batch(rows, "--logprobs", 0)
    assert (len(short["token_ids"]), yes["text"], no["text"]) == (2, "yes", "no")
    assert (yes["sampling_params"]["structured_outputs"], "parsed_reply" in yes) == (
        {"choice": ["yes"]},
        False,
    )
    assert "response_format" in bad["error"]
    assert call["parsed_reply"]["tool_calls"] == [{"name": "now", "arguments": "{}"}]
    assert thought["parsed_reply"]["reasoning"] == "Two cities."
    report = verify(tmp_path / "out", speaker.folder, **speaker.sizes)
    assert [one["verdict"] for one in report["sequences"]] == ["exact"] * 5


def test_pandas_reads_every_seed_exactly_beside_failed_rows(batch, tmp_path):
    rows = [{"prompt": "a", "n": 3}, "{", {"prompt": "a", "seed": "x"}, {"prompt": "", "seed": 4}]
    rows[1] += '"prompt"'
    _, out, _ = batch(rows, "--max-tokens", 1)
    seeds = [row["seed"] for row in out]
    assert (max(seeds) > 2**53, out[4]["input_seed"], seeds[5]) == (True, "x", 4)
    assert pandas.read_json(tmp_path / "out", lines=True)["seed"].tolist() == seeds


def test_scoring_gives_the_bits_that_generation_reported(batch, speaker):
    _, generated, _ = batch([{"prompt": "abc", "n": 2}], "--max-tokens", 9, "--logprobs", 0)
    said = [*HELLO, {"role": "assistant", "content": "Hi"}]
    rows = [
        *generated,
        {"prompt": "ab", "completion": "xyz", "label": 1},
        {"messages": said},
        {"prompt_token_ids": [1] * speaker.llm.max_model_len},
        {"prompt_token_ids": [1] * speaker.llm.max_model_len, "completion": "a"},
        {"prompt": ""},
    ]
    code, out, err = batch(rows, "--score", name="scores")
    assert code == 1, err
    assert (code, "2 rows failed" in err, "max_model_len" in out[5]["error"]) == (1, True, True)
    for before, after in zip(generated, out, strict=False):
        assert after["logprobs"] == before["logprobs"]
        assert after["cumulative_logprob"] == sum(before["logprobs"])
    assert (out[2]["label"], out[2]["token_ids"]) == (1, speaker.llm.tokenize("xyz"))
    chat = speaker.llm.chat_prompt(said, add_generation_prompt=False)
    expected = speaker.llm.score(chat)[0][1:].tolist()
    assert out[3]["prompt_logprobs"] == [None, *expected]
    assert out[3]["cumulative_logprob"] == sum(expected)
    assert batch(rows, name="scores")[0] == 2  # Generating cannot resume what scoring began.
    assert "--top-p does not apply" in batch(rows, "--score", "--top-p", 0.5, name="more")[2]


def test_one_schema_serves_every_row_that_has_no_form(batch, tmp_path):
    schema = json.dumps({"enum": ["yes"]})
    (tmp_path / "schema.json").write_text(schema, encoding="utf-16")
    own = {"guided_choice": ["no"]}
    rows = [{"prompt": "a"}, {"prompt": "a", **own}]
    _, out, _ = batch(rows, "--json-schema", tmp_path / "schema.json")
    assert [row["text"] for row in out] == ['"yes"', "no"]
    requests = [{"custom_id": at, "url": COMPLETIONS, "body": x} for at, x in enumerate(rows)]
    _, out, _ = batch(requests, "--json-schema", schema, name="openai")
    assert [row["response"]["body"]["choices"][0]["text"] for row in out] == ['"yes"', "no"]
    code, out, err = batch(rows, "--json-schema", '{"uniqueItems": true}', name="bad")
    assert (code, out, "uniqueItems" in err) == (2, [], True)
