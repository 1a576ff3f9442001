"""Whatever the grammar of tool calls allows, the parser reads back as calls that fit the schema."""

import json

import jsonschema
import numpy as np
import pytest

from mtp_jax import InputError, ReplyParser, SamplingParams, StructuredOutputsParams
from mtp_jax.constraints.constraint import Constraint
from mtp_jax.constraints.rules import Rules
from mtp_jax.constraints.vocabulary import Vocabulary
from mtp_jax.sampling.masks import holds
from mtp_jax.text.frontend import Frontend
from testkit.schemas import RECORDS, SHAPES, record, text
from testkit.tiny import CONFIGS, VOCAB, write_checkpoint

CLOSERS = b"\n</parameter>\n", b'"', b"}", b"]", b"<tool_call>"


@pytest.fixture(scope="module", params=["xml", "json", "xml with tokens"])
def vocabulary(request, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("tools"), CONFIGS["qwen3_next"])
    if "tokens" in request.param:
        added = {263: {"content": "<tool_call>"}, 264: {"content": "</tool_call>"}}
        (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    return Vocabulary(Frontend(folder, VOCAB, "{{ 1 }}" if request.param == "json" else None))


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def walk(vocabulary, body, seed):
    """A random text that the grammar allows. It often takes the chance to close a value."""
    params = SamplingParams(structured_outputs=StructuredOutputsParams.from_request(body))
    constraint = Constraint(Rules.of(params, [1], vocabulary))
    rng = np.random.default_rng(seed)
    tokens = []
    wanted = []
    while len(tokens) < 3000:
        mask = constraint.allowed()
        if not wanted and rng.random() < 0.4:
            wanted = vocabulary.encode(CLOSERS[rng.integers(len(CLOSERS))].decode())
        if not (wanted and holds(mask, wanted[0])):
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
            wanted = [int(rng.choice(allowed))]
        token = wanted.pop(0)
        if token in vocabulary.frontend.end_tokens:
            written = vocabulary.frontend.tokenizer.decode(tokens)
            return ReplyParser("", body["tools"]).feed(written, last=True)
        constraint.push(token)
        tokens.append(token)
    pytest.fail("it did not end")


@pytest.mark.parametrize("shape", ["record", "optional", "reference", "union", "tree"])
def test_a_required_call_fits_its_strict_schema(vocabulary, shape):
    for seed, fields in enumerate(RECORDS.values()):
        schema = SHAPES[shape](fields)
        body = {"tools": [tool("f", schema, strict=True)], "tool_choice": "required"}
        reply = walk(vocabulary, body, seed)
        assert (reply.content, bool(reply.tool_calls)) == ("", True)
        for call in reply.tool_calls:
            arguments = json.loads(call.arguments)
            jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())


def test_each_tool_choice(vocabulary):
    free_text = record({"a": {"type": "string"}})
    tools = [tool("one", free_text, strict=True), tool("two", None)]

    def names(**body):
        replies = [walk(vocabulary, {"tools": tools, **body}, seed) for seed in range(40)]
        assert not any("<function=" in reply.content for reply in replies)
        return {tuple(call.name for call in reply.tool_calls) for reply in replies}

    assert names(tool_choice={"type": "function", "function": {"name": "two"}}) == {("two",)}
    assert names(tool_choice="required", parallel_tool_calls=False) == {("one",), ("two",)}
    assert max(map(len, names(tool_choice="required"))) > 1
    assert {("one",), ("two",)} <= names()
    either = names(response_format={"type": "json_schema", "json_schema": {"schema": text()}})
    assert {(), ("one",)} <= either


def test_only_a_strict_tool_is_refused_for_a_keyword(vocabulary):
    schema = record({"a": {"type": "array", "uniqueItems": True, "maxItems": 0}})
    assert walk(vocabulary, {"tools": [tool("f", schema)], "tool_choice": "required"}, 0).tool_calls
    with pytest.raises(InputError, match="uniqueItems"):
        walk(vocabulary, {"tools": [tool("f", schema, strict=True)]}, 0)


NO_DASH = {"type": "string", "pattern": "^(?!-)[a-z-]+$"}
UNENFORCEABLE = {
    "lookahead": NO_DASH,
    "nested": {"type": "array", "items": NO_DASH, "maxItems": 1},
    "backreference": {"type": "string", "pattern": r"^(a)\1$"},
    "keys": {"type": "object", "patternProperties": {"^(?!x)": {}}, "additionalProperties": False},
    "reference": {"$ref": "https://example.org/schema"},
    "type": {"type": "float"},
    "bounds": {"type": "string", "minLength": 3, "maxLength": 2},
}


@pytest.mark.parametrize("case", UNENFORCEABLE)
def test_what_cannot_be_enforced_is_passed_over_and_the_rest_is_kept(vocabulary, case):
    schema = record({"a": UNENFORCEABLE[case], "b": {"type": "string", "pattern": "^[xy]{3}$"}})
    reply = walk(vocabulary, {"tools": [tool("f", schema)], "tool_choice": "required"}, 1)
    arguments = json.loads(reply.tool_calls[0].arguments)
    assert (arguments.keys(), len(arguments["b"]), arguments["b"].strip("xy")) == ({*"ab"}, 3, "")
    with pytest.raises(InputError, match="cannot be enforced"):
        walk(vocabulary, {"tools": [tool("f", schema, strict=True)]}, 0)


def test_only_allowed_tools_are_called(vocabulary):
    tools = [tool(name, None) for name in ("one", "two", "three")]
    for mode in ("auto", "required"):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[1:]}}
        body = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        replies = [walk(vocabulary, body, seed) for seed in range(30)]
        assert {call.name for reply in replies for call in reply.tool_calls} == {"two", "three"}
