"""The official clients, and an agent framework, against each of the server's three APIs."""

import json
from typing import Literal

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from mtp_jax import LLM
from testkit.rig import LIMIT
from testkit.serving import CHAT, COMPLETIONS, HELLO, SPEECH, Served, joined

PARAMETERS = {"type": "object", "properties": {"days": {"type": "integer"}}}
ARGUMENTS = [{"city": "Oslo"}, {"days": 3}]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
EXTRA = {"extra_body": SPEECH | THINKING}
SAY_K = {"extra_body": {"allowed_token_ids": list(b"k"), "seed": 1}}
each_way = pytest.mark.parametrize("stream", [False, True])


class Verdict(BaseModel):
    ok: bool
    mood: Literal["up", "down"]


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as opened:
        yield opened


@pytest.fixture
def claude(served):
    with anthropic.Anthropic(base_url=served.url, api_key="none", max_retries=0) as opened:
        yield opened


@pytest.fixture
def chats(monkeypatch):
    """The messages of each chat that the server renders."""
    seen = []
    render = LLM.chat_prompt

    def spy(self, messages, **options):
        seen.append(messages)
        return render(self, messages, **options)

    monkeypatch.setattr(LLM, "chat_prompt", spy)
    return seen


def assert_is_the_second_turn(messages):
    _, turn, *results = messages
    assert (turn["role"], turn["reasoning"]) == ("assistant", "Two cities.")
    assert "Looking." in str(turn["content"])
    assert [one["tool_call_id"] for one in results] == [call["id"] for call in turn["tool_calls"]]
    assert [(one["role"], one["content"]) for one in results] == [("tool", "5")] * 2


@each_way
def test_a_tool_loop_on_chat_completions(client, chats, stream):
    def ask(**body):
        tools = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
        body |= {"model": "m", "tools": tools}
        if not stream:
            return client.chat.completions.create(**body).choices[0].message
        with client.chat.completions.stream(**body) as events:
            return events.until_done().current_completion_snapshot.choices[0].message

    turn = ask(messages=HELLO, **EXTRA)
    assert [json.loads(call.function.arguments) for call in turn.tool_calls] == ARGUMENTS
    results = [{"role": "tool", "tool_call_id": x.id, "content": "5"} for x in turn.tool_calls]
    assert ask(messages=[*HELLO, turn, *results], max_tokens=2, **SAY_K).content == "kk"
    assert_is_the_second_turn(chats[-1])


@each_way
def test_a_tool_loop_on_responses(client, chats, stream):
    def ask(**body):
        tools = [{"type": "function", "name": "weather", "parameters": PARAMETERS, "strict": None}]
        body |= {"model": "m", "tools": tools, "store": False}
        if not stream:
            return Response.model_validate(client.responses.create(**body).to_dict())
        events = list(client.responses.create(**body, stream=True))
        for event in events:
            TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
        assert [event.sequence_number for event in events] == list(range(len(events)))
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == events[-1].response.output_text
        return events[-1].response

    first = ask(input="Hello", **EXTRA)
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text) == ("Two cities.", "Looking.")
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    assert (first.status, first.usage.output_tokens_details.reasoning_tokens) == ("completed", 2)
    results = [{"type": "function_call_output", "call_id": x.call_id, "output": "5"} for x in calls]
    second = ask(input=[*HELLO, *first.output, *results], max_output_tokens=2, **SAY_K)
    assert (second.output_text, second.incomplete_details.reason) == ("kk", "max_output_tokens")
    assert_is_the_second_turn(chats[-1])


@each_way
def test_a_tool_loop_on_messages(claude, chats, stream):
    tools = [{"name": "weather", "input_schema": PARAMETERS}]

    def ask(**body):
        body |= {"model": "m", "tools": tools}
        if not stream:
            return claude.messages.create(**body)
        with claude.messages.stream(**body) as events:
            return events.get_final_message()

    thinking = {"type": "enabled", "budget_tokens": 9}
    first = ask(messages=HELLO, max_tokens=20, thinking=thinking, extra_body=SPEECH)
    thought, said, *calls = first.content
    assert (thought.thinking, said.text, first.stop_reason) == (
        "Two cities.",
        "Looking.",
        "tool_use",
    )
    assert [call.input for call in calls] == ARGUMENTS
    counted = claude.messages.count_tokens(
        model="m", messages=HELLO, tools=tools, thinking=thinking
    )
    assert counted.input_tokens == first.usage.input_tokens + first.usage.cache_read_input_tokens

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "5"} for call in calls]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = ask(messages=HELLO + turns, max_tokens=9, stop_sequences=["kkk"], **SAY_K)
    assert (second.stop_reason, second.stop_sequence) == ("stop_sequence", "kkk")
    assert_is_the_second_turn(chats[-1])


def test_each_client_parses_an_answer_into_a_pydantic_object(client, claude):
    extra = {"model": "m", "extra_body": {"seed": 1, "logit_bias": dict.fromkeys(b" \t\n", -9)}}
    chat = client.chat.completions.parse(messages=HELLO, response_format=Verdict, **extra)
    parsed = chat.choices[0].message.parsed
    assert isinstance(parsed, Verdict)
    assert client.responses.parse(input=HELLO, text_format=Verdict, **extra).output_parsed == parsed
    message = claude.messages.parse(messages=HELLO, output_format=Verdict, max_tokens=99, **extra)
    assert message.parsed_output == parsed


def test_each_api_forces_a_call(client, claude):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}
    extra = {"model": "m", "extra_body": {"seed": 1, "logit_bias": dict.fromkeys(b" \t", -9)}}
    tools = [{"type": "function", "name": "f", "parameters": schema}]
    choice = {"type": "function", "name": "f"}
    (call,) = client.responses.create(input=HELLO, tools=tools, tool_choice=choice, **extra).output
    (use,) = claude.messages.create(
        messages=HELLO,
        tools=[{"name": "f", "input_schema": schema}],
        tool_choice={"type": "tool", "name": "f"},
        max_tokens=99,
        **extra,
    ).content
    assert (use.name, use.input.keys()) == (call.name, {"ok"})
    assert json.loads(call.arguments) == use.input


@pytest.mark.slow
@pytest.mark.parametrize("api", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai_calls_a_tool_and_gets_a_typed_result(served, api):
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    asked = []

    def settings(context):
        """A random model must be told when to call, as a trained one would know."""
        choice = "none" if asked else "required"
        biases = dict.fromkeys(b" \t", -9)
        body = {"tool_choice": choice, "parallel_tool_calls": False, "logit_bias": biases}
        return {"extra_body": body | {"seed": 1}}

    provider = OpenAIProvider(base_url=f"{served.url}/v1", api_key="none")
    model = getattr(models, api)("m", provider=provider)
    agent = Agent(model, output_type=NativeOutput(Verdict), model_settings=settings)

    @agent.tool_plain
    def lock(hard: bool) -> str:
        asked.append(hard)
        return "5"

    assert isinstance(agent.run_sync("Hi").output, Verdict)
    assert len(asked) == 1


def test_errors_have_each_apis_form_and_words(client, claude):
    long = [{"role": "user", "content": "z" * LIMIT}]
    too_many = {"min_tokens": LIMIT}
    words = f"This model's maximum context length is {LIMIT} tokens"
    for ask in (
        lambda: client.chat.completions.create(model="m", messages=long),
        lambda: client.chat.completions.create(model="m", messages=HELLO, extra_body=too_many),
        lambda: client.completions.create(model="m", prompt=[1] * LIMIT),
        lambda: client.responses.create(model="m", input=long),
    ):
        with pytest.raises(openai.BadRequestError) as raised:
            ask()
        assert words in raised.value.body["message"]
    with pytest.raises(anthropic.BadRequestError) as raised:
        claude.messages.create(model="m", messages=long, max_tokens=1)
    error = raised.value.body["error"]
    assert (error["type"], words in error["message"]) == ("invalid_request_error", True)
    assert error["message"].startswith("prompt is too long")

    stuck = {"model": "m", "stream": True, "extra_body": {"min_tokens": 3}}
    stuck["extra_body"]["structured_outputs"] = {"choice": ["a"]}
    with pytest.raises(openai.APIError, match="banned"):
        list(client.responses.create(input="a", **stuck))
    with pytest.raises(anthropic.APIError, match="banned"):
        list(claude.messages.create(messages=HELLO, max_tokens=9, **stuck))


IMAGE = {"type": "image", "source": {"type": "url", "url": "data:,"}}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/responses", {"previous_response_id": "resp_1"}, "stores no responses"),
        ("/v1/responses", {"tools": [{"type": "teleport"}]}, "the type teleport"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ("/v1/responses", {"background": True}, "background"),
        ("/v1/responses", {"n": 2}, "n:"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [IMAGE]}]}, "image"),
        ("/v1/messages", {"tools": [{"name": "f"}]}, "input_schema"),
        ("/v1/messages", {"tool_choice": {"type": "any"}}, "no tools"),
        ("/v1/messages", {"context_management": {"edits": [{"keep": 1}]}}, "context_management"),
    ],
    ids=range(9),
)
def test_what_the_other_apis_cannot_do_is_named(served, path, body, cause):
    valid = {"input": "a"} if "responses" in path else {"messages": HELLO}
    response = served.post(path, json=valid | body)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True)


def test_a_coding_agents_preamble_is_understood(served, chats):
    marked = {"cache_control": {"type": "ephemeral"}}
    system = [
        {"type": "text", "text": x, **marked} for x in ("x-anthropic-billing-header: 7", "Be")
    ]
    edits = [{"type": "clear_thinking_20251015", "keep": "all"}]
    body = {"system": system, "messages": HELLO, "context_management": {"edits": edits}}
    body |= {"metadata": {"user_id": "a"}, "output_config": {"effort": "high"}, "max_tokens": 1}
    assert served.post("/v1/messages?beta=true", json=body).status_code == 200
    assert chats == [[{"role": "system", "content": "Be"}, *HELLO]]


def test_anthropics_header_carries_the_api_key(speaker):
    with Served(speaker, keys=["one"]) as served:
        url = "/v1/messages/count_tokens"
        right, wrong = (
            served.post(url, json={"messages": HELLO}, headers={"x-api-key": key})
            for key in ("one", "two")
        )
    assert (right.status_code, wrong.json()["error"]["type"]) == (200, "authentication_error")


def test_effort_continuation_and_the_models_details(served, client):
    def prompt(**body):
        return served.ask("/detokenize", tokens=served.ask("/tokenize", **body)["tokens"])["prompt"]

    assert prompt(messages=HELLO, reasoning_effort="low").endswith("<think>\n")
    assert "<think>" not in prompt(messages=HELLO, reasoning_effort="none")
    begun = [*HELLO, {"role": "assistant", "content": "Well, "}]
    assert prompt(messages=begun, continue_final_message=True).endswith("<|im_start|>Well, ")
    asked = served.ask(CHAT, messages=begun, continue_final_message=True, max_tokens=1)
    counted = served.ask("/v1/messages/count_tokens", messages=begun)
    assert asked["usage"]["prompt_tokens"] == counted["input_tokens"]

    assert client.models.retrieve("alias").max_model_len == LIMIT
    assert "a/b" in served.get("/v1/models/a/b").json()["error"]["message"]
    info = served.get("/tokenizer_info").json()
    assert ("{{ m.content }}" in info["chat_template"], "tokenizer_class" in info) == (True, True)


@pytest.mark.parametrize("as_ids", [False, True])
def test_text_offset_indexes_the_returned_text(served, as_ids):
    """The prompt has a character of three tokens, and the answer a special token and a stop."""
    order = [0xC3, 0xA9, 261, 258, *b"!?#"]
    body = {"prompt": "€x", "echo": True, "logprobs": 0, "stop": "!?#", **SPEECH}
    body |= {"logit_bias": {token: 1000 - 100 * at for at, token in enumerate(order)}}
    body |= {"return_tokens_as_token_ids": as_ids, "seed": 1}
    (choice,) = served.ask(COMPLETIONS, **body)["choices"]
    assert choice["text"] == "€xéabcd"
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 2, 2, 3, 3, 7, 7, 7]
    assert joined(served.ask(COMPLETIONS, **body, stream=True)) == [choice]
