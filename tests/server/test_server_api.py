"""The server's replies: the library's own output, in vLLM's shapes, streamed or not."""

import json
import re
from dataclasses import replace

import pytest
from openai import OpenAI

from mtp_jax import Reply, SamplingParams, ToolCall
from testkit.rig import LIMIT, chosen_logprobs, job
from testkit.serving import CHAT, COMPLETIONS, HELLO, SPEECH, Served, joined
from testkit.tiny import VOCAB

_DAYS = {"properties": {"days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": _DAYS}}]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


def paths(value, at=""):
    """Where it has values that are not null."""
    if isinstance(value, list):
        return {path for item in value for path in paths(item, at)}
    if isinstance(value, dict):
        return {path for key, item in value.items() for path in paths(item, f"{at}.{key}")}
    return set() if value is None else {re.sub(r"[.]\d+", "", at)[1:]}


def under(prefix, names):
    return {prefix + name for name in names.split()}


@pytest.mark.parametrize("stream", [False, True])
def test_replies_have_the_fields_that_vllms_have(served, stream):
    """Those of vLLM 0.32.0, but for its fingerprint."""
    body = {"max_tokens": 4, "prompt_logprobs": 1, "return_token_ids": True, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    common = under("", "id object created model") | under("choices.", "index finish_reason")
    common |= under("usage.", "prompt_tokens completion_tokens total_tokens")
    prompt = " ".join(under("prompt_logprobs.", "logprob rank decoded_token")) + " prompt_token_ids"
    text = under("choices.", f"text token_ids {prompt}")
    text |= under("choices.logprobs.", "text_offset token_logprobs tokens")
    assert common | text <= paths(served.ask(COMPLETIONS, prompt="xz", logprobs=2, **body))

    chat = under("", f"{prompt} choices.token_ids")
    chat |= under("choices.delta." if stream else "choices.message.", "role content")
    for place in ("choices.logprobs.content.", "choices.logprobs.content.top_logprobs."):
        chat |= under(place, "token logprob bytes")
    reply = served.ask(CHAT, messages=HELLO, logprobs=True, top_logprobs=2, **body)
    assert common | chat <= paths(reply)


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0, "frequency_penalty": 0.5, "presence_penalty": 1, "ignore_eos": True},
        {"temperature": 1.3, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2},
        {"n": 3, "stop": ["a", "b"], "include_stop_str_in_output": True, "logit_bias": {97: 4}},
        {"stop_token_ids": [7], "min_tokens": 4, "logit_bias": {7: 50}},
        {"skip_special_tokens": False, "logit_bias": {261: 8}},
    ],
)
def test_a_completion_is_the_librarys_output(speaker, params):
    params = {"max_tokens": 20, "seed": 5, "logprobs": 2} | params
    prompts = ["abcd?", "é" * 40]
    speaker.reset()
    results = speaker.llm.generate(
        prompts, replace(speaker.llm.get_default_sampling_params(), **params)
    )
    with Served(speaker) as served:
        reply = served.ask(COMPLETIONS, prompt=prompts, return_token_ids=True, **params)
    outs = [out for result in results for out in result.outputs]
    for index, (choice, out) in enumerate(zip(reply["choices"], outs, strict=True)):
        names = "text", "token_ids", "finish_reason", "stop_reason", "seed"
        assert [choice[name] for name in names] == [getattr(out, name) for name in names]
        chosen = chosen_logprobs(out)
        assert (choice["index"], choice["logprobs"]["token_logprobs"]) == (index, chosen)
    assert reply["usage"]["prompt_tokens"] == 2 + 80
    assert reply["usage"]["completion_tokens"] == sum(len(out.token_ids) for out in outs)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": ["ab", "cd"], "n": 2, "logprobs": 3, "echo": True}),
        (COMPLETIONS, {"prompt": [[1, 2], [3]], "stop": ["abab", "xyxy"], "logit_bias": {256: 7}}),
        (COMPLETIONS, {"prompt": job(200).prompt, "n": 3, "prompt_logprobs": 1}),
        (COMPLETIONS, {"prompt": "a", "logit_bias": {0xC3: 9, 0xA9: 9}, "logprobs": 0}),
        (CHAT, {"messages": HELLO, "n": 2, "logprobs": True, "top_logprobs": 2, **THINKING}),
        (CHAT, {"messages": HELLO, "tools": TOOLS, **SPEECH, **THINKING}),
    ],
)
def test_a_stream_adds_up_to_the_whole_reply(served, path, body):
    body = body | {"seed": 1, "max_tokens": 24, "return_token_ids": True}
    whole = served.ask(path, **body, cache_salt="cold too")
    *chunks, last = served.ask(path, **body, stream=True, stream_options={"include_usage": True})
    assert joined(chunks) == whole["choices"]
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert joined(served.ask(path, **body, stream=True)) == whole["choices"]  # With a warm cache.
    assert chunks[0].get("prompt_token_ids") == whole.get("prompt_token_ids")


def test_reasoning_and_calls_reach_openais_client_and_the_library(speaker):
    calls = [ToolCall("weather", '{"city": "Oslo"}'), ToolCall("weather", '{"days": 3}')]
    speaker.reset()
    (result,) = speaker.llm.chat(HELLO, SamplingParams(**SPEECH), tools=TOOLS, **THINKING)
    assert result.outputs[0].reply == Reply("Two cities.", "Looking.", calls)

    with Served(speaker) as served, OpenAI(base_url=f"{served.url}/v1", api_key="none") as client:
        asked = {
            "model": "alias",
            "messages": HELLO,
            "tools": TOOLS,
            "extra_body": SPEECH | THINKING,
        }
        (choice,) = client.chat.completions.create(**asked).choices
        assert (choice.finish_reason, choice.message.reasoning) == ("tool_calls", "Two cities.")
        assert [ToolCall(**x.function.to_dict()) for x in choice.message.tool_calls] == calls
        assert len({x.id for x in choice.message.tool_calls}) == 2
        assert served.rig.llm.stats().accepted_by_position[1]  # Several tokens came at once.

        (one,) = client.chat.completions.create(**asked, parallel_tool_calls=False).choices
        (none,) = client.chat.completions.create(**asked, tool_choice="none").choices
        assert (len(one.message.tool_calls), none.message.tool_calls) == (1, None)
        assert (none.finish_reason, none.message.content.count("<tool_call>")) == ("stop", 2)

        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "5"}
        turns = [*HELLO, choice.message, result]
        assert client.chat.completions.create(model="m", messages=turns, max_tokens=1).choices


def test_echo_scores_a_prompt(served):
    body = {"prompt": [120, 258, 33], "echo": True, "logprobs": 1, "prompt_logprobs": 3}
    reply = served.ask(COMPLETIONS, **body, max_tokens=0)
    (choice,) = reply["choices"]
    scores = reply["choices"][0]["logprobs"]
    assert (choice["text"], reply["usage"]["completion_tokens"]) == ("xabcd!", 0)
    assert (scores["tokens"], scores["text_offset"]) == (["x", "abcd", "!"], [0, 1, 5])
    assert scores["token_logprobs"][:2] == [None, choice["prompt_logprobs"][1]["258"]["logprob"]]
    assert len(scores["top_logprobs"][1]) <= 2 < len(choice["prompt_logprobs"][1])
    numbered = served.ask(COMPLETIONS, **body, max_tokens=1, return_tokens_as_token_ids=True)
    assert numbered["choices"][0]["logprobs"]["tokens"][:2] == ["token_id:120", "token_id:258"]


def test_a_tokens_bytes_are_exact_for_part_of_a_character(served):
    body = {"messages": HELLO, "logprobs": True, "max_tokens": 1, "logit_bias": {0x9F: 99}}
    assert served.ask(CHAT, **body)["choices"][0]["logprobs"]["content"][0]["bytes"] == [0x9F]


def test_the_reported_seed_repeats_a_sample_and_chat_runs_to_the_limit(served):
    body = {"messages": [{"role": "user", "content": "z" * (LIMIT - 40)}], "ignore_eos": True}
    reply = served.ask(CHAT, **body, n=2)
    first, second = reply["choices"]
    again = served.ask(CHAT, **body, seed=second["seed"])
    assert first["message"] != second["message"] == again["choices"][0]["message"]
    assert again["usage"]["total_tokens"] == LIMIT


def test_cached_tokens_and_metrics(served):
    before = served.metrics()
    body = {"prompt": job(140).prompt, **SPEECH}
    replies = [served.ask(COMPLETIONS, **body, cache_salt=salt) for salt in (None, None, "other")]
    assert [x["usage"]["prompt_tokens_details"]["cached_tokens"] for x in replies] == [0, 128, 0]
    expected = {
        "prompt_tokens_total": 420,
        "prefix_cache_queries_total": 420,
        "prefix_cache_hits_total": 128,
        "generation_tokens_total": 18,
        "request_success_total:stop": 3,
        "spec_decode_num_drafts_total": 6,
        "spec_decode_num_draft_tokens_total": 12,
        "spec_decode_num_accepted_tokens_per_pos_total:0": 6,
        "time_to_first_token_seconds_count": 3,
        "inter_token_latency_seconds_count": 6,
        "iteration_tokens_total_count": 9,
        "request_queue_time_seconds_count": 3,
        "e2e_request_latency_seconds_count": 3,
        "kv_cache_usage_perc": 0,
    }
    after = served.metrics()
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    assert 'vllm:num_requests_running{engine="0",model_name="m"} 0.0' in served.get("/metrics").text


def test_models_and_tokens(served):
    listed = served.get("/v1/models").json()["data"]
    assert [(x["id"], x["max_model_len"]) for x in listed] == [("m", LIMIT), ("alias", LIMIT)]
    text = "abcd é<|im_end|>" * 100
    reply = served.ask("/tokenize", prompt=text, return_token_strs=True)
    assert (reply["count"], reply["token_strs"][:2]) == (500, ["abcd", " "])
    assert served.ask("/detokenize", tokens=reply["tokens"]) == {"prompt": text}
    asked = served.ask(CHAT, messages=HELLO, max_tokens=1, return_token_ids=True, **THINKING)
    assert (
        served.ask("/tokenize", messages=HELLO, **THINKING)["tokens"] == asked["prompt_token_ids"]
    )


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
REFUSED = [
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format"),
    (CHAT, {"structured_outputs": {"regex": "a("}}, "structured_outputs"),
    (CHAT, {"guided_json": {"not": {"type": "null"}}}, "not"),
    (CHAT, {"guided_regex": "a", "guided_choice": ["a"]}, "give one"),
    (CHAT, {"guided_regex": "a", "allowed_token_ids": [98]}, "banned"),
    (CHAT, {"tool_choice": "required"}, "no tools"),
    (CHAT, {"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "not among the tools"),
    (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "continue_final"),
    (CHAT, {"reasoning_effort": "some"}, "reasoning_effort"),
    (CHAT, {"messages": IMAGE}, "image_url"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": HELLO * 16385}, "at most 16384"),
    (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "lone surrogate"),
    (CHAT, {"tools": [{"function": {}}]}, "tools[0].function.name"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"min_tokens": LIMIT}, "max_model_len"),
    *(
        (COMPLETIONS, {name: value}, name)
        for name, value in [
            *(("guided_json", 1), ("best_of", 2), ("suffix", "b"), ("temprature", 0)),
            *(("temperature", "0"), ("temperature", float("nan")), ("n", 129), ("n", True)),
            *(("stop", ["a"] * 129), ("stop", "\udc00"), ("stop_token_ids", [VOCAB])),
            *(("logit_bias", {"a": 1}), ("logprobs", 21), ("seed", 2**64), ("max_tokens", 0)),
            *(("repetition_penalty", 1e-40), ("stream_options", {}), ("cache_salt", "")),
            *(("prompt", ""), ("prompt", []), ("prompt", [1, "a"]), ("prompt", "z" * 10**6)),
            *(("prompt", [1] * LIMIT), ("prompt", ["a"] * 1025), ("\ud800", 1)),
        ]
    ),
    (COMPLETIONS, {"prompt": [[1], [VOCAB]], "stream": True}, f"not {VOCAB}"),
    (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, "1024"),
    ("/tokenize", {}, "prompt or messages"),
    ("/detokenize", {"tokens": [VOCAB]}, f"not {VOCAB}"),
]


def test_what_cannot_be_done_gets_a_400_that_names_it(served):
    valid = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "a"}}
    cases = [(path, json.dumps(valid.get(path, {}) | body), cause) for path, body, cause in REFUSED]
    for body in ["", "{", "[]", "null", b"\xff\xfe\xfd", "[" * 10**5, '{"n": ' + "9" * 5000 + "}"]:
        cases.append((COMPLETIONS, body, "JSON"))
    for path, content, cause in cases:
        response = served.post(path, content=content, headers={"content-type": "application/json"})
        assert response.status_code == 400, content[:200]
        assert response.json()["error"].keys() == {"message", "type", "param", "code"}
        assert cause in response.json()["error"]["message"]
    assert served.post(CHAT, json={"model": "x", "messages": HELLO}).json()["error"]["code"] == 404
    assert served.get("/nowhere").json()["error"]["code"] == 404
    assert not served.rig.llm.has_unfinished_requests()


def test_fields_that_ask_for_nothing_are_accepted(served):
    idle = {"user": "x", "best_of": 1, "suffix": None, "response_format": {"type": "text"}}
    body = {"prompt": "a", "seed": 1, "max_tokens": 3}
    plain = served.ask(COMPLETIONS, **body)["choices"]
    assert served.ask(COMPLETIONS, **body | idle, top_k=50.0, stop=[])["choices"] == plain


def test_a_seed_of_minus_one_asks_for_a_random_seed(served):
    replies = [served.ask(COMPLETIONS, prompt="a", max_tokens=1, seed=-1) for _ in range(2)]
    assert len({-1, *(reply["choices"][0]["seed"] for reply in replies)}) == 3


@pytest.mark.parametrize("number", ["1e999", "NaN", "-Infinity"])
def test_a_number_that_a_reply_could_not_repeat_is_refused(served, number):
    tool = {"type": "function", "name": "f", "parameters": {"maximum": "NUMBER"}}
    for name, value in [
        ("tools", [tool]),
        ("temperature", "NUMBER"),
        ("tool_choice", {"name": "f", "more": "NUMBER"}),
    ]:
        body = {"input": "a", "max_output_tokens": 1, "tools": [tool | {"parameters": {}}]}
        text = json.dumps(body | {name: value}).replace('"NUMBER"', number)
        headers = {"content-type": "application/json"}
        response = served.post("/v1/responses", content=text, headers=headers)
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_api_keys_share_no_cached_prefix(speaker):
    text = "a secret " * 20
    bodies = {
        COMPLETIONS: {"prompt": text},
        CHAT: {"messages": [{"role": "user", "content": f"1{text}"}]},
        "/v1/messages": {"messages": [{"role": "user", "content": f"2{text}"}]},
        "/v1/responses": {"input": f"3{text}"},
    }
    with Served(speaker, keys=["one", "two"]) as served:

        def hits(path, key, **more):
            before = speaker.llm.stats().cached_tokens
            body = bodies[path] | {"max_tokens": 1} | more
            assert served.post(path, json=body, headers={"x-api-key": key}).is_success
            return speaker.llm.stats().cached_tokens > before

        for path in bodies:
            assert [hits(path, key) for key in ("one", "one", "two")] == [False, True, False]
        assert not hits(COMPLETIONS, "two", cache_salt="0/")


def test_an_api_key_guards_all_but_health_and_metrics(speaker):
    with Served(speaker, keys=["one", "two"]) as served:

        def status(path, key=None):
            return served.get(path, headers={"authorization": key} if key else {}).status_code

        keys = None, "Bearer on", "Basic one", "Bearer é".encode(), "Bearer one", "bearer two"
        assert [status("/v1/models", key) for key in keys] == [401] * 4 + [200] * 2
        assert [status(path) for path in ("/tokenize", "/health", "/metrics")] == [401, 200, 200]
