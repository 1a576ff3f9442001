"""What `mtp-jax verify` reads, and what it writes."""

import json
import math
from contextlib import suppress
from html.parser import HTMLParser
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtp_jax import InputError, SamplingParams, verify
from mtp_jax.cli.main import EXIT_INTERNAL_ERROR
from mtp_jax.engine.options import Options
from mtp_jax.oracle.inputs.outputs import Reader
from mtp_jax.oracle.inputs.replies import replies_in_stream
from testkit.faults import generated
from testkit.judging import ROW, SCORES, lines, reply, stream
from testkit.mutation import mutated
from testkit.rig import job
from testkit.serving import CHAT, COMPLETIONS, HELLO


def entries(**more):
    return {
        "content": [
            {"token": "?", "logprob": x, "id": i} | more
            for i, x in zip([3, 4], SCORES, strict=True)
        ]
    }


FORMATS = {
    "rows": lines(ROW | {"logprobs": SCORES}),
    "a list": json.dumps([ROW | {"logprobs": SCORES}], indent=1),
    "maps": lines(ROW | {"logprobs": [{"3": {"logprob": -0.5}, "9": {}}, {"4": -0.25}]}),
    "vLLM": json.dumps(reply(**ROW, logprobs={"token_logprobs": SCORES}), indent=2),
    "vLLM's chat": lines(
        reply(token_ids=[3, 4], logprobs=entries()) | {"prompt_token_ids": [1, 2]}
    ),
    "SGLang's chat": lines(
        reply(prompt_token_ids=[1, 2], response_token_ids=[3, 4], logprobs=entries())
    ),
    "SGLang": lines(
        {
            "text": "?",
            "meta_info": {
                "id": "a",
                "prompt_tokens": 2,
                "input_token_logprobs": [[None, 1, None], [-3, 2, None]],
                "output_token_logprobs": [[-0.5, 3, None], [-0.25, 4, None]],
            },
        }
    ),
    "llama.cpp": lines({"request": {"prompt": [1, 2]}, "response": reply(logprobs=entries())}),
    "a stream": stream(
        reply(prompt_token_ids=[1, 2], token_ids=[3], logprobs={"token_logprobs": [-0.5]}),
        reply(prompt_token_ids=None, token_ids=[4], logprobs={"token_logprobs": [-0.25]}),
        {"id": "a", "choices": [], "usage": {}},
    ),
    "a batch": lines(
        {
            "custom_id": "a",
            "error": None,
            "id": "x",
            "response": {"body": reply(token_ids=[3, 4], logprobs=entries())},
        },
        {"custom_id": "a", "body": {"prompt": "\x01\x02", "logprobs": 2}},
    ),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_every_format_gives_the_same_output(read, name, encoding, newline):
    (x,) = read(FORMATS[name].replace("\n", newline), encoding)
    assert (x.id, x.prompt, x.tokens, x.logprobs) == ("a", [1, 2], [3, 4], SCORES)
    assert not x.retokenised


def test_what_llama_cpp_leaves_out_is_not_taken_for_a_fault(read):
    asked = {"request": {"prompt": [1, 2]}}
    (x,) = read(lines(asked | {"response": reply(logprobs=entries(logprob=0.0, top_logprobs=[]))}))
    assert all(map(math.isnan, x.logprobs))
    short = reply(logprobs=entries(), text="abc") | {"timings": {"predicted_n": 3}}
    (x,) = read(lines(asked | {"response": short}))
    assert (x.tokens, x.logprobs, x.retokenised) == ([256, 99], None, True)


def test_parameters_come_from_the_row_then_flags_then_the_generation_config(speaker):
    def params(row, **flags):
        x = Reader(Options(speaker.folder), flags).output(ROW | row, 0)
        return x.params.temperature, x.params.top_k, x.params.max_tokens, x.temperature_source

    assert params({}) == (0.7, 50, None, "generation config")
    assert params({}, temperature=0, max_tokens=9) == (0, 50, 9, "flags")
    stated = {"temperature": 1, "max_new_tokens": 5}
    assert params(stated, temperature=0, top_k=3) == (1, 3, 5, "row")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 300) | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["body", "choices", "id", "logprob", "content"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)
KEYS = [*ROW, "logprobs", "choices", "meta_info", "response", "request", "messages", "prompt"]
KEYS += ["custom_id", "body", "stop", "sampling_params", "text", "condition", "rows", "logit_bias"]


@settings(max_examples=300)
@given(changes=st.dictionaries(st.sampled_from(KEYS), JSON, max_size=3))
def test_any_record_is_read_or_refused_with_its_place(reader, changes):
    try:
        outputs, _ = reader.outputs([("here", ROW | changes)])
    except InputError as error:
        assert str(error).startswith("here")  # noqa: PT017
    else:
        for x in outputs:
            assert x.prompt or "is not modelled here" in x.unknown
            assert isinstance(x.tokens, list)


CHAT_CHOICE = {"message": {"content": "a"}, "token_ids": [3, 4], "logprobs": entries()}
USAGE = {"usage": {"completion_tokens": 2}, "timings": {"predicted_n": 2}}
MORE_RECORDS = [
    [ROW | {"sample_index": 1, "seed": 0, "sampling_params": {"top_k": 2}, "later_turns": [ROW]}],
    [{"condition": {}, "rows": [ROW | {"stop": ["a"], "logit_bias": {"3": 1}}]}],
    [{"messages": HELLO, "chat_template_kwargs": {"x": 1}, "extra_body": {}, "text": "a"}],
    [{"request": {"prompt": ["a"]}, "response": reply(**CHAT_CHOICE) | USAGE}],
]
JSON_FORMATS = [name for name in FORMATS if name not in ("a list", "vLLM", "a stream")]
RECORDS = [
    list(map(json.loads, FORMATS[name].splitlines())) for name in JSON_FORMATS
] + MORE_RECORDS
CHUNKS = [
    reply(prompt_token_ids=[1, 2], delta={"content": "a"}, token_ids=[3, 4], logprobs=entries()),
    reply(delta={"content": "b"}, token_ids=[3, 4], logprobs=entries(), finish_reason="stop"),
    json.loads(FORMATS["SGLang"]),
]


@settings(max_examples=600)
@given(records=st.sampled_from(RECORDS).flatmap(mutated))
def test_a_damaged_record_is_read_or_refused_as_bad_input(reader, records):
    with suppress(InputError):
        reader.outputs(("here", record) for record in records)


@settings(max_examples=200)
@given(chunks=mutated(CHUNKS))
def test_a_damaged_stream_is_read_or_refused_as_bad_input(reader, chunks):
    with suppress(InputError):
        reader.outputs(("here", whole) for whole in replies_in_stream(stream(*chunks)))


def test_the_records_that_get_damaged_are_valid_to_begin_with(reader):
    for records in [*RECORDS, replies_in_stream(stream(*CHUNKS))]:
        outputs, errors = reader.outputs(("here", record) for record in records)
        assert (bool(outputs), errors) == (True, [])


@pytest.mark.parametrize("error", [TypeError, ValueError, KeyError])
@pytest.mark.parametrize(
    "where", ["replies._append_fields", "replies._choice_row", "outputs._read_logprobs"]
)
def test_a_bug_in_a_reader_is_not_reported_as_bad_input(run, checkpoint, tmp_path, where, error):
    (tmp_path / "file").write_text(FORMATS["a stream"])
    with mock.patch(f"mtp_jax.oracle.inputs.{where}", side_effect=error("planted")):
        code, _, err = run("verify", tmp_path / "file", "--model", checkpoint("qwen3_next"))
    assert (code, "Traceback" in err, "planted" in err) == (EXIT_INTERNAL_ERROR, True, True)


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("", [], "holds no output"),
        ("Some text.", [], "plain text needs --prompt"),
        (lines(ROW) + '{"id": ', [], "line 2 is not valid JSON"),
        (lines(ROW, ROW | {"token_ids": [272]}), [], "line 2: a token id"),
        (lines(ROW | {"logprobs": [-1]}), [], "each of 2 tokens"),
        (lines(ROW | {"token_ids": [1] * 4095}), [], "more than max_model_len=4096"),
        (lines(ROW), ["--engine", "ollama"], "engine must be"),
        (lines(reply(text="a")), [], "return_token_ids"),
        (lines(reply(**ROW) | {"usage": {"completion_tokens": 4}}), [], "usage counts 4"),
        (lines({"choices": 3}), [], "line 1: choices must be a list"),
        (lines(ROW | {"sampling_params": [1]}), [], "sampling_params must be a JSON object"),
        (lines(ROW | {"logprobs": [{"9": -1}, -1]}), [], "must be a number or null"),
        ("data: {\n", [], "not valid JSON"),
        ('data: {"choices": %s}' % ("[" * 99 + "]" * 99), [], "nested more than"),
        (stream(reply(text="a"), reply(text=[1])), [], "changes its type"),
        (lines({"error": {"message": "full"}}), [], "holds an error"),
        (lines(ROW), ["--engine-dtype", "int4"], "engine_dtype must be"),
        (lines(ROW), ["--dtype", "bfloat16"], "runs in float32"),
        (lines(ROW), ["--top-p", 0], "top_p"),
        (lines(ROW), ["--baseline", "file"], "a baseline needs 1000 tokens"),
        (lines(ROW), ["--json", "file"], "written over"),
        (lines(ROW), ["--html", "no/page"], "not a folder"),
    ],
)
def test_bad_input_is_one_line_and_code_2(
    run, checkpoint, tmp_path, monkeypatch, text, flags, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text(text)
    code, out, err = run("verify", "file", "--model", checkpoint("qwen3_next"), *flags)
    assert (code, out, cause in err, err.count("\n")) == (2, "", True, 1), err
    assert (tmp_path / "file").read_text() == text


def test_our_servers_replies_verify_whole_and_streamed(served, speaker, run, tmp_path):
    asked = {"max_tokens": 20, "return_token_ids": True, "n": 2}
    bodies = {
        COMPLETIONS: {"prompt": "a", "logprobs": 1},
        CHAT: {"messages": HELLO, "logprobs": True},
    }
    for streamed in (False, True):
        replies = [
            served.post(path, json=asked | x | {"stream": streamed}) for path, x in bodies.items()
        ]
        (tmp_path / "file").write_text("\n".join(x.text for x in replies))
        code, out, _ = run("verify", tmp_path / "file", *speaker.flags)
        assert (code, "No corruption found: all 4 outputs are in exact agreement" in out) == (
            0,
            True,
        )
        assert (
            "Assumed temperature 0.7 for 4 outputs (from the generation config), with top_k=50."
        ) in out


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.names = set()
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.names.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.text += text


def test_the_command_writes_what_the_function_returns_and_text_stays_text(rig, run, tmp_path):
    hostile = '"><script src=x>\x1b[2J\u202e[red]{{ 1 }}'
    rig.reset(k=2, blocks=8)
    with rig.runner.padded():
        good, bad = generated(
            rig.llm, [job(9).prompt] * 2, SamplingParams(temperature=0, ignore_eos=True)
        )
    bad |= {"id": f"{hostile}\nNo corruption found\ud800", "logprobs": None}
    bad["token_ids"] += hostile.encode()
    file, report, page = (tmp_path / name for name in ("file", "report", "page"))
    file.write_text(lines(good, bad))
    code, out, _ = run("verify", file, *rig.flags, "--json", report, "--html", page)
    written, returned = json.loads(report.read_text()), verify([good, bad], rig.folder, **rig.sizes)
    assert written.pop("command").startswith(f"mtp-jax verify {file} ")
    assert returned.pop("command").startswith("mtp_jax.verify(..., model=")
    assert written == returned
    assert (code, out.count("\nCorruption found"), "[red]" in out) == (1, 1, True)
    assert "\nNo corruption found" not in out
    shown = Page(page.read_text(encoding="utf-8"))
    assert not {"script", "src", "href"} & (shown.tags | shown.names)
    assert '"><script src=x>\\x1b[2J' in shown.text
    assert not {"\x1b", "\u202e"} & set(out + shown.text)


def test_plain_text_is_retokenised_with_a_warning(rig, run, tmp_path):
    letters = {"logit_bias": dict.fromkeys(range(65, 91), 100.0)}
    rig.reset(k=2, blocks=8)
    with rig.runner.padded():
        text = (
            rig.llm.chat(HELLO, SamplingParams(temperature=0, max_tokens=40, **letters))[0]
            .outputs[0]
            .text
        )
    rows = [{"messages": HELLO, "text": x} | letters for x in (text, text + "a", text + "a" * 20)]
    report = verify(rows, rig.folder, temperature=0, **rig.sizes)
    assert [x["verdict"] for x in report["sequences"]] == ["exact", "inconclusive", "corrupted"]
    (tmp_path / "answer.txt").write_text(text[0])
    code, _, err = run("verify", tmp_path / "answer.txt", "--prompt", "Hello", *rig.flags)
    assert (code, "re-tokenised" in err) == (3, True)
