"""Reasoning and tool calls: what is parsed, and that it does not depend on how the text is cut."""

import json
from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtp_jax import Reply, ReplyParser, ToolCall

THINKING = "<|im_start|>assistant\n<think>\n"
SCHEMAS = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "level": {"enum": [1, 2]},
    "place": {"$ref": "#/$defs/Place"},
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": SCHEMAS}}}]
AS_JSON = '<tool_call>\n{"name": "f", "arguments": {"text": "é"}}\n</tool_call>'


def tagged(**values):
    inner = "".join(f"<parameter={key}>\n{x}\n</parameter>\n" for key, x in values.items())
    return f"<tool_call>\n<function=f>\n{inner}</function>\n</tool_call>"


def call(**arguments):
    return ToolCall("f", json.dumps(arguments, ensure_ascii=False))


def parsed(text, prompt="", tools=TOOLS, cuts=()):
    parser = ReplyParser(prompt, tools)
    edges = [0, *sorted(cuts), len(text)]
    parts = [parser.feed(text[a:b]) for a, b in pairwise(edges)] + [parser.feed("", last=True)]
    return Reply(
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        [one for part in parts for one in part.tool_calls],
    )


def test_reasoning_text_and_two_calls_cut_at_any_two_places():
    text = f"<think>\nHm.\n\n<b>\n</think>\n\nLooking.\n\n{AS_JSON}\n{tagged(count=3)}\n"
    expected = Reply("Hm.\n\n<b>", "Looking.", [call(text="é"), call(count=3)])
    assert ReplyParser("", TOOLS).feed(text, last=True) == expected
    for cuts in [*combinations(range(len(text)), 2), range(len(text))]:
        assert parsed(text, cuts=cuts) == expected, cuts


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        (THINKING, "Hm.\n</think>\n\n  Yes.\n", Reply("Hm.", "  Yes.\n")),
        (THINKING, "Cut short </thi", Reply("Cut short </thi")),
        (THINKING, f"I might {AS_JSON}, or not", Reply(f"I might {AS_JSON}, or not")),
        (THINKING, f"I might {AS_JSON}\n</think>\nNo.", Reply(f"I might {AS_JSON}", "No.")),
        (THINKING, f"Yes.\n{AS_JSON}\n{AS_JSON}\n", Reply("Yes.", "", [call(text="é")] * 2)),
        ("", "<function=g>\n</function> and <function=", None),
        ("", "Now:\n<function=f>\n</function>\n</tool_call>", Reply("", "Now:", [call()])),
        ("", '<tool_call>{"name": "f", "args": {"count": 1}}</tool_call>', None),
        ("", '<tool_call>{"name": "f", "arguments": {"count": 1, "count": 2}}</tool_call>', None),
        (
            "",
            tagged(count=1).replace("</function>", "<parameter=count>2</parameter></function>"),
            None,
        ),
        ("", tagged(text="a\n<parameter=other>\nb"), None),
        ("", tagged(text=tagged(count=1)).rpartition("</parameter>")[0], None),
        (THINKING + "\n</think>\n\n", "Write <think> and </think>.", None),
        ("", "\n\n  def f():\n", None),
        ("", " <thi", None),
        ("", f"Here:\n{AS_JSON[:-5]}", None),
        ("", '\n<tool_call>{"name": "f", "arguments": {"count": NaN}}</tool_call>\n', None),
        ("", '<tool_call>{"name": 1}</tool_call> <tool_call>[]</tool_call>', None),
        ("", "<tool_call><function=f>stray</function></tool_call>", None),
        ("", f"<tool_call>{'[' * 5000}</tool_call>", None),
        ("", f"Use <tool_call>.\n{AS_JSON}", Reply("", "Use <tool_call>.", [call(text="é")])),
        ("", '<tool_call>{"name": "f"}</tool_call>\nDone.', Reply("", "Done.", [call()])),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_is_no_tag_and_no_call_stays_text(prompt, text, expected):
    assert parsed(text, prompt) == (expected or Reply(content=text))


@pytest.mark.parametrize("prompt", ["", THINKING])
@pytest.mark.parametrize("whole", [AS_JSON, tagged(text="é")], ids=["json", "xml"])
def test_a_whole_call_needs_no_closing_tag(prompt, whole):
    unclosed = whole.removesuffix("</tool_call>")
    for text, count in [(unclosed.strip(), 1), (unclosed + whole, 2), (whole + unclosed, 2)]:
        assert parsed(text, prompt) == Reply(tool_calls=[call(text="é")] * count)
        assert parsed(text, prompt, cuts=range(len(text))) == parsed(text, prompt)


def test_an_answer_that_is_cut_off_within_a_value_is_no_call():
    text = tagged(text="a\n</function>").rpartition("\n</parameter>")[0]
    assert parsed(text) == Reply(content=text)


def test_without_tools_a_call_is_text():
    assert parsed(AS_JSON, tools=None) == Reply(content=AS_JSON)


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        *(("text", "007", "007"), ("text", "null", "null"), ("text", "\n a\n", "\n a\n")),
        *(("count", "7", 7), ("count", "seven", "seven"), ("count", "NaN", "NaN")),
        *(("flag", "true", True), ("flag", "False", False), ("items", '["a", 1]', ["a", 1])),
        *(("maybe", "None", None), ("maybe", "12", "12"), ("level", "2", 2)),
        *(("place", '{"x": 1}', {"x": 1}), ("unlisted", "1", "1")),
    ],
)
def test_a_tagged_value_takes_its_type_from_the_schema(key, written, meant):
    assert parsed(tagged(**{key: written})).tool_calls == [call(**{key: meant})]


def test_an_argument_may_hold_the_tags():
    text = 'Write </parameter> and "</tool_call>" last.'
    quoted = json.dumps({"name": "f", "arguments": {"text": text}})
    for written in (f"<tool_call>{quoted}</tool_call>", tagged(text=text)):
        assert parsed(written) == Reply(tool_calls=[call(text=text)])


def test_a_dropped_closing_tag_loses_no_parameter():
    written = tagged(count=1, flag="true").replace("</parameter>\n", "")
    assert parsed(written).tool_calls == [call(count=1, flag=True)]


def test_one_wrapper_may_hold_two_calls_and_json_may_say_parameters():
    both = tagged(text="cellar").removesuffix("</tool_call>") + tagged(text="front")[12:]
    assert parsed(both) == Reply(tool_calls=[call(text="cellar"), call(text="front")])
    assert parsed(both.replace("</parameter>\n", "")) == parsed(both)
    assert parsed(AS_JSON.replace("arguments", "parameters")) == parsed(AS_JSON)


ZIP = {"properties": {"zip": {"type": "string"}}}
AGE = {"properties": {"zip": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("schema", "meant"),
    [
        (
            {"properties": {"zip": {"$ref": "#/$defs/Zip"}}, "$defs": {"Zip": {"type": "string"}}},
            "21",
        ),
        ({"properties": {"zip": {"const": "21"}}}, "21"),
        ({"properties": {"zip": {"allOf": [{"type": "string"}, {"title": "Zip"}]}}}, "21"),
        ({"oneOf": [{"properties": {}}, AGE]}, 21),
        ({"allOf": [AGE]}, 21),
        ({"$ref": "#/$defs/A", "$defs": {"A": AGE | {"$ref": "#"}}}, 21),
        ({"anyOf": [ZIP]}, "21"),
        ({"properties": {"zip": {"type": "int"}}}, 21),
        ({"additionalProperties": {"type": "number"}}, 21),
    ],
)
def test_a_type_is_found_behind_references_and_combinations(schema, meant):
    tools = [{"function": {"name": "f", "parameters": schema}}]
    assert parsed(tagged(zip=21), tools=tools).tool_calls == [call(zip=meant)]


# A value may quote any tag, or a whole call. Only a lone `</parameter>` before another tag is
# beyond telling apart from the value's end, so here each piece is followed by a letter.
QUOTED = ["</function>", "</tool_call>", "</function></tool_call>", "</parameter>", "<tool_call>"]
QUOTED += ["<function=f>", '"', "\\", "\n", "{", tagged(count=1), AS_JSON]
TEXTS = st.lists(st.sampled_from(QUOTED), max_size=4).map(lambda x: "a".join(["", *x, ""]))
ARGUMENTS = st.fixed_dictionaries({}, optional={"text": TEXTS, "count": st.integers(0, 99)})
FORMS = {
    "tagged": lambda arguments: tagged(**arguments),
    "bare": lambda arguments: tagged(**arguments)[12:-13],
    "JSON": lambda x: f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': x})}\n</tool_call>",
}


@settings(max_examples=500)
@given(
    calls=st.lists(st.tuples(st.sampled_from(sorted(FORMS)), ARGUMENTS), max_size=3), data=st.data()
)
def test_the_calls_that_are_returned_are_those_that_were_written(calls, data):
    text = "\n".join(FORMS[form](arguments) for form, arguments in calls)
    written = [call(**arguments) for _, arguments in calls]
    places = st.integers(0, len(text))
    assert parsed(text, cuts=data.draw(st.lists(places))) == Reply(tool_calls=written)
    short = text[: data.draw(places)]
    # Cut just after a quoted closing tag, it reads as a whole call that has left out a tag.
    if not short.rstrip().endswith(("</function>", "</tool_call>")):
        found = parsed(short).tool_calls
        assert found == written[: len(found)]


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", AS_JSON, tagged(count=1)]
PIECES += ["<function=f>", "<function=", "</function>", "<parameter=text>", "</parameter>"]


@settings(max_examples=500)
@given(
    pieces=st.lists(st.sampled_from([*PIECES, *'\n\n <{"a']), max_size=12),
    prompt=st.sampled_from(["", THINKING]),
    data=st.data(),
)
def test_any_text_cut_anywhere_gives_the_same_reply(pieces, prompt, data):
    text = "".join(pieces)
    whole = ReplyParser(prompt, TOOLS).feed(text, last=True)
    assert parsed(text, prompt, cuts=data.draw(st.lists(st.integers(0, len(text))))) == whole
    assert parsed(text, prompt, cuts=range(len(text))) == whole


def test_a_call_that_we_parsed_goes_back_through_the_published_template(rig):
    written = tagged(text="a\nb", flag=True, items="[1]")
    (one,) = parsed(written).tool_calls
    turn = {"role": "assistant", "reasoning": "Hm.", "tool_calls": [{"function": vars(one)}]}
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Go."}]
    prompt = rig.llm.chat_prompt([*messages, turn], tools=TOOLS, limit=4096)["prompt"]
    assert f"<think>\nHm.\n</think>\n\n{written}<|im_end|>" in prompt


def test_a_bug_in_the_parser_is_not_taken_for_a_malformed_call(monkeypatch):
    monkeypatch.setattr("mtp_jax.text.tool_schemas._as_list", lambda schema: 1 + schema)
    with pytest.raises(TypeError):
        ReplyParser(tools=TOOLS).feed(tagged(count=3), last=True)
