"""Constrained outputs have their form, and the promise holds for them at any k and in any batch."""

import json
import re
from dataclasses import replace

import jsonschema
import pytest

from mtp_jax import InputError, SamplingParams, StructuredOutputsParams
from testkit.rig import Job, job, varied
from testkit.schemas import RECORDS, SCHEMAS, record
from testkit.tiny import END_OF_TEXT, TURN_END

K = 4
THINKING = list(b"<think>\n")
# A random model would never close a value, and would fill every gap with white space.
TO_THE_POINT = {**dict.fromkeys(b'"}],', 3.0), **dict.fromkeys(b" \t\n", -3.0)}


def constrained(salt, prompt=(), **params):
    usual = {"max_tokens": 280, "seed": salt, "logprobs": 1, "logit_bias": TO_THE_POINT}
    return Job([*job(5, salt).prompt, *prompt], SamplingParams(**usual | params))


@pytest.mark.parametrize("every", [13, pytest.param(1, marks=pytest.mark.slow)])
def test_each_schema_gives_valid_json_alone_and_with_four_drafts_in_a_batch(rig, every):
    schemas = list(SCHEMAS.values())[::every]
    jobs = [
        constrained(salt, structured_outputs={"json": schema}, temperature=salt % 4 / 2)
        for salt, schema in enumerate(schemas)
    ]
    with rig.decoding_padded_to(1):
        rig.begin(jobs)
    with rig.decoding_padded_to(16):
        outputs = rig.check([*jobs, job(70)], k=K, blocks=8)
    finished = 0
    for schema, out in zip(schemas, outputs, strict=False):
        assert out.finish_reason in ("stop", "length")
        if out.finish_reason == "stop":
            checker = jsonschema.FormatChecker()
            jsonschema.validate(json.loads(out.text), schema, format_checker=checker)
            finished += 1
    print(f"{finished} of {len(schemas)} finished")
    assert finished >= 0.9 * len(schemas)
    assert len(SCHEMAS) >= 200


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"\d{3}-[a-c]{2,4}é"}, r"\d{3}-[a-c]{2,4}é"),
        ({"choice": ["abcd", "ab/x", 'q"']}, 'abcd|ab/x|q"'),
        ({"grammar": 'start: "(" N ("+" N)? ")"\nN: /[1-9]/'}, r"\([1-9](\+[1-9])?\)"),
        ({"grammar": 'root ::= "a" [x-z]+ "}"'}, "a[x-z]+}"),
        ({"json_object": True}, r"(?s)\{.*\}"),
        ({"json": record(RECORDS["quiz"]), "disable_any_whitespace": True}, '{"answer":".","w.*'),
    ],
    ids=range(6),
)
def test_each_kind_of_form_is_followed(rig, form, pattern):
    jobs = [constrained(salt, structured_outputs=form, top_k=salt) for salt in range(3)]
    with rig.decoding_padded_to(16):
        for out in rig.check(jobs, k=K):
            assert re.fullmatch(pattern, out.text)
            assert out.finish_reason == "stop"


@pytest.mark.parametrize("offset", range(K + 1))
def test_each_boundary_at_each_position_of_a_window(rig, offset):
    """The first step accepts `offset` drafts and the rest all, which shifts every later window."""
    form = {"regex": "[a-h]{7}"}
    closing = dict.fromkeys(b"</think>", 9.0)
    jobs = [
        constrained(1, THINKING, structured_outputs=form, thinking_token_budget=9),
        constrained(2, THINKING, thinking_token_budget=6, max_tokens=24),
        constrained(3, structured_outputs=form),
        constrained(4, THINKING, structured_outputs=form, thinking_token_budget=0),
        constrained(5, THINKING, structured_outputs=form, logit_bias=closing, max_tokens=40),
    ]
    with rig.decoding_padded_to(16):
        first, second, third, fourth, fifth = rig.check(
            jobs, lambda done: offset if done == 1 else K, k=K
        )
    assert re.fullmatch(rb"(?s).{9,12}</think>\n{0,2}[a-h]{7}", spelled(rig, first))
    assert 6 <= second.token_ids.index(ord("<"), 6) <= 9
    assert "</think>" in second.text
    assert re.fullmatch("[a-h]{7}", third.text)
    assert re.fullmatch(r"</think>\n{0,2}[a-h]{7}", fourth.text)
    assert fifth.finish_reason == "length"  # The reasoning may not end the output.


@pytest.mark.parametrize("budget", range(1, 6))
def test_the_budget_lets_the_reasoning_end_its_character(rig, budget):
    """The model writes each byte once, in order, as long as it may."""
    thought = "😀é".encode()
    biases = {byte: 900 - 100 * at for at, byte in enumerate(thought)}
    steered = {"logit_bias": biases, "repetition_penalty": 1000, "temperature": 0}
    one = constrained(1, THINKING, thinking_token_budget=budget, max_tokens=14, **steered)
    with rig.decoding_padded_to(16):
        (out,) = rig.check([one], K, k=K)
    assert out.text.startswith("😀</think>" if budget <= 4 else "😀é</think>")


def spelled(rig, out):
    return b"".join(map(rig.llm.token_bytes, out.token_ids[:-1]))


@pytest.mark.parametrize("offset", range(K + 1))
def test_the_model_closes_its_reasoning_at_each_position_of_a_window(rig, offset):
    """Bad words leave it no other way to go on, so the grammar starts with no budget's help."""
    text = "uvwyz"[: offset + 1] + "</think>"
    detours = [a + b for at, a in enumerate(text[:-1]) for b in text if b != text[at + 1]]
    biases = dict.fromkeys(text.encode(), 50.0) | {ord("u"): 99.0}
    form = {"choice": ["012", "345"]}
    one = constrained(1, THINKING, structured_outputs=form, bad_words=detours, logit_bias=biases)
    with rig.decoding_padded_to(16):
        (out,) = rig.check([one], K, k=K)
    assert re.fullmatch(text + r"\n{0,2}(012|345)", out.text)


def test_a_token_that_closes_the_reasoning_may_not_also_begin_the_answer(speaker):
    """The speaker has a token that ends with "</th", and one that is "ink>" and then prose."""
    biases = {TURN_END + 1: 500.0, TURN_END + 2: 400.0}
    one = constrained(1, THINKING, logit_bias=biases, repetition_penalty=1000, max_tokens=2)
    free, held = speaker.check([one, one.having(structured_outputs={"regex": "a"})], slots=1)
    assert ("Looking" in free.text, "Looking" in held.text) == (True, False)


@pytest.mark.parametrize("position", range(K))
@pytest.mark.parametrize("illegal", [ord("z"), END_OF_TEXT, 256])
def test_an_illegal_draft_at_each_position_changes_nothing(rig, position, illegal):
    """Token 256 is "ab", which the grammar accepts as text but forbids as a spelling of "abcd"."""
    one = constrained(1, structured_outputs={"regex": "([0-9]{2}abcd){5}"})
    with rig.decoding_padded_to(16):
        rig.begin([one], k=K)
        expected = rig.references[repr(one)].outputs[0].token_ids
        rig.add("one", one)

        def drafts(seq):
            coming = (expected[len(seq.token_ids) :] + [0] * K)[:K]
            return [*coming[:position], illegal, *coming[position + 1 :]]

        rig.script(drafts)
        rig.finish()
    assert (len(expected), 256 in expected) == (16, False)


def test_the_promise_holds_through_preemption_the_cache_and_auto(rig):
    form = {"regex": "[a-z ]{90}"}
    jobs = [constrained(1, job(100).prompt, structured_outputs=form, seed=s, n=2) for s in range(2)]
    with rig.decoding_padded_to(16):
        rig.check(jobs, k=2, pages=7, snapshots=8)
        assert rig.preemptions
        rig.check(jobs, varied(K), k=K)
        rig.check(jobs, k="auto")


def test_forced_tokens_are_drafted(rig):
    one = constrained(
        1, structured_outputs={"choice": ["a fixed text, with no choice"]}, trace=True
    )
    with rig.decoding_padded_to(16):
        (out,) = rig.check([one], k=K)
    assert [step.accepted for step in out.steps[:-1]] == [K] * (len(out.steps) - 1) != []


def test_bad_words_and_allowed_ids(rig):
    free = job(5, max_tokens=120, temperature=3, allowed_token_ids=list(b"pqr "))
    jobs = [free, free.having(bad_words=["pq", "rrp"]), free.having(bad_words=["q"])]
    with rig.decoding_padded_to(16):
        plain, pairs, single = (out.text for out in rig.check(jobs, varied(K), k=K))
    assert (set(plain), "pq" in plain) == (set("pqr "), True)
    assert ("pq" in pairs, "rrp" in pairs, set(pairs)) == (False, False, set("pqr "))
    assert set(single) == set("pr ")


def test_a_dead_end_fails_only_its_own_request(rig):
    stuck = constrained(1, structured_outputs={"regex": "[0-9]{3}"}, min_tokens=6)
    with rig.decoding_padded_to(16):
        out, other = rig.check([stuck, job(9)], k=K)
    assert (out.finish_reason, out.stop_reason, len(out.token_ids)) == ("error", "constraint", 3)
    assert ("min_tokens" in out.error, other.finish_reason) == (True, "length")


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": nested(500)}, "cannot be enforced"),
        ({"json": {"description": "x" * (1 << 20)}}, "the limit is"),
        ({"regex": "(?=a)b"}, "cannot be enforced"),
        ({"grammar": "start: " + "(" * 20000 + '"a"' + ")" * 20000}, "cannot be enforced"),
        ({"grammar": "start: other"}, "other"),
        ({"choice": []}, "not empty"),
        ({"regex": "a", "json_object": True}, "give one"),
        ({"structural_tag": "a"}, "structural_tag"),
    ],
    ids=range(12),
)
def test_a_form_that_cannot_be_enforced_is_refused_with_the_cause(rig, form, cause):
    with pytest.raises(InputError, match=cause):
        rig.llm.prepare_request("a", "a", SamplingParams(structured_outputs=form))


def test_a_prepared_request_is_queued_once_and_keeps_its_schema(rig):
    schema = {"const": 1}
    params = replace(job(1).params, ignore_eos=False)
    params.structured_outputs = StructuredOutputsParams(json=schema)
    queue = rig.llm.prepare_request("a", "a", params)
    schema["const"] = 2
    assert not rig.llm.has_unfinished_requests()
    queue()
    rig.finish()
    assert rig.latest["a"].outputs[0].text == "1"
    with pytest.raises(InputError, match="queued already"):
        queue()


def test_a_grammar_with_too_many_open_parses_fails_only_its_own_request(rig):
    form = {"grammar": 'start: x\nx: x x | "a"'}
    params = job(
        1, max_tokens=250, min_tokens=250, ignore_eos=False, structured_outputs=form
    ).params
    tangled, other = rig.llm.generate(["a", "b"], [params, job(1).params])
    assert "max is 400" in tangled.outputs[0].error
    assert other.outputs[0].finish_reason == "length"


def test_a_long_list_of_choices(rig):
    choices = [f"label {number}" for number in range(20_000)]
    params = job(1, max_tokens=20, ignore_eos=False, structured_outputs={"choice": choices}).params
    assert rig.llm.generate("a", params)[0].outputs[0].text in choices
    params = replace(params, structured_outputs={"choice": ["", "a", "ab"]}, n=40, temperature=50)
    assert {out.text for out in rig.llm.generate("a", params)[0].outputs} == {"", "a", "ab"}
