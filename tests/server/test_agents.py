"""Requests in the shapes that coding agents send. scripts/agents.py runs the real ones."""

import json

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from mtp_jax import LLM, __version__
from mtp_serve.jobs import RequestReader
from mtp_serve.routes.messages import Messages
from mtp_serve.routes.responses import Responses
from testkit import PUBLISHED
from testkit.rig import LIMIT, Rig
from testkit.serving import CHAT, COMPLETIONS, HELLO, Served

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
TEMPLATE = (PUBLISHED / "Qwen3.6-27B" / "chat_template.jinja").read_text()


def function(name, **more):
    parameters = {"type": "object", "properties": {"n": {"const": 1}}, "required": ["n"]}
    return {"type": "function", "name": name, "parameters": parameters, **more}


PATCH = {"type": "custom", "name": "patch"}
PATCH["format"] = {"type": "grammar", "syntax": "regex", "definition": r'\+"a"\n'}
LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "begin"'}
CODEX = {
    "stream": True,
    "input": [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": x}]}
        for x in ("You write code.", "The sandbox is open.")
    ]
    + HELLO,
    "tools": [
        function("run", strict=False),
        {"type": "namespace", "name": "team", "description": "Helpers.", "tools": [function("go")]},
        {"type": "custom", "name": "edit", "format": LARK},
        PATCH,
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"summary": "auto"},
    "text": {"verbosity": "low"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a",
    "client_metadata": {"thread_id": "a"},
}


@pytest.fixture(scope="module")
def roomy(checkpoint):
    """Qwen3.6's template, and room for its lesson on tools."""
    sizes = {"max_model_len": 8192, "hf_overrides": {"max_position_embeddings": 8192}}
    return Rig(
        checkpoint("qwen3_next"), dtype="float32", max_num_seqs=4, chat_template=TEMPLATE, **sizes
    )


@pytest.fixture
def agent(roomy, padded):
    with Served(roomy) as served:
        yield served


def prompt(roomy, model, **body):
    chat = model.model_validate(body).as_chat()
    return RequestReader(roomy.llm, ["m"]).chat(chat).prompts[0]["prompt"]


def response(agent, **body):
    """Check every event against the SDK's types, and return the last one's response."""
    reply = agent.post(RESPONSES, json={"seed": 1, "enable_thinking": False} | body)
    assert reply.status_code == 200, reply.text
    events = [json.loads(x[6:]) for x in reply.text.splitlines() if x.startswith("data: ")]
    for event in events:
        if "response" in event:
            event["response"] |= {"tools": [], "tool_choice": "auto"}  # They are as we sent them.
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    return events[-1]["response"]


def test_codexs_tools_are_shown_to_the_model(roomy):
    text = prompt(roomy, Responses, **CODEX)
    shown = [json.loads(x)["function"] for x in text.splitlines() if x.startswith('{"type"')]
    assert [one["name"] for one in shown] == ["run", "team__go", "edit", "patch"]
    assert "Helpers." in shown[1]["description"]
    assert LARK["definition"] in shown[2]["parameters"]["properties"]["input"]["description"]
    assert "You write code.\n\nThe sandbox is open." in text


@pytest.mark.parametrize(
    ("choice", "expected", "written"),
    [
        (
            {"type": "function", "name": "go"},
            {"type": "function_call", "namespace": "team", "name": "go", "arguments": '{"n": 1}'},
            "<function=team__go>\n<parameter=n>\n1\n",
        ),
        (
            {"type": "custom", "name": "patch"},
            {"type": "custom_tool_call", "name": "patch", "input": '+"a"\n'},
            '<function=patch>\n<parameter=input>\n+"a"\n\n',
        ),
    ],
    ids=["namespace", "custom"],
)
def test_a_call_comes_back_in_codexs_form_and_goes_in_again(agent, choice, expected, written):
    (call,) = response(agent, **CODEX | {"tool_choice": choice})["output"]
    assert {key: call[key] for key in expected} == expected
    result = {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "done"}
    again = prompt(agent.rig, Responses, **CODEX | {"input": [*HELLO, call, result]})
    assert (written in again, "<tool_response>\ndone" in again) == (True, True)


@pytest.mark.parametrize(
    ("tool", "arguments", "field"),
    [
        ({"type": "shell"}, {"commands": ["ls"]}, "action"),
        ({"type": "local_shell"}, {"command": ["ls"]}, "action"),
        ({"type": "apply_patch"}, {"type": "delete_file", "path": "a"}, "operation"),
        ({"type": "tool_search", "execution": "client"}, {"query": "a"}, "arguments"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_built_in_tool_that_the_client_runs(agent, monkeypatch, tool, arguments, field):
    said = json.dumps({"name": tool["type"], "arguments": arguments})
    form = {"structured_outputs": {"choice": [f"<tool_call>{said}</tool_call>"]}}
    monkeypatch.setattr("mtp_jax.sampling.structured._calls_of", lambda *_, **__: {})
    (call,) = response(agent, input=HELLO, tools=[tool], stream=True, **form)["output"]
    assert call["type"] == f"{tool['type']}_call"
    assert arguments.items() <= call[field].items()
    again = prompt(agent.rig, Responses, input=[*HELLO, call], tools=[tool])
    assert f"<function={tool['type']}>\n<parameter=" in again


def test_a_chat_has_custom_tools_and_the_older_functions(agent):
    asked = {"messages": HELLO, "enable_thinking": False, "seed": 1}
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "ab"}}
    custom = {"type": "custom", "custom": {"name": "patch", "format": grammar}}
    reply = ChatCompletion.model_validate(
        agent.ask(CHAT, **asked, tools=[custom], tool_choice=custom)
    )
    assert reply.choices[0].message.tool_calls[0].custom.input == "ab"
    older = {"functions": [function("f")], "function_call": {"name": "f"}}
    (choice,) = agent.ask(CHAT, **asked, **older)["choices"]
    assert choice["message"]["function_call"] == {"name": "f", "arguments": '{"n": 1}'}
    assert (choice["finish_reason"], "tool_calls" in choice["message"]) == ("function_call", False)


def test_tools_that_come_or_go_leave_the_start_of_the_prompt_as_it_was(roomy):
    tools = [function("run"), function("later", defer_loading=True)]
    start = prompt(roomy, Responses, input=HELLO, tools=tools).partition("Hello")[0]
    assert "later" not in start
    assert "later" in prompt(roomy, Responses, input=HELLO, tools=[*tools, {"type": "tool_search"}])
    changes = {"add": [{"reference": function("later")}], "remove": [function("run")]}
    items = [*HELLO, {"type": "configuration_update", "tools": changes}]
    before, _, after = prompt(roomy, Responses, input=items, tools=tools).partition("Hello")
    assert (before, '"later"' in after, "no longer be called: run" in after) == (start, True, True)
    chat = Responses.model_validate({"input": items, "tools": tools}).as_chat()
    assert [tool["function"]["name"] for tool in chat.calling["tools"]] == ["later"]


def test_references_to_tools_cannot_multiply_a_request(agent):
    tools = [{"name": "f", "description": "z" * 10**5, "input_schema": {}}]
    found = [{"type": "tool_reference", "tool_name": "f"}] * 10**4
    result = {"type": "tool_result", "tool_use_id": "a", "content": found}
    body = {"tools": tools, "messages": [{"role": "user", "content": [result]}]}
    assert "stand for over" in agent.post(MESSAGES, json=body).json()["error"]["message"]


def test_a_failed_result_says_so_and_old_thinking_can_be_cleared(roomy):
    def turn(number, **result):
        thought = {"type": "thinking", "thinking": f"Thought {number}", "signature": "a"}
        use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
        answer = {"type": "tool_result", "tool_use_id": "a", "content": "No file.", **result}
        return [
            {"role": "assistant", "content": [thought, use]},
            {"role": "user", "content": [answer]},
        ]

    body = {"messages": [*HELLO, *turn(1), *HELLO, *turn(2, is_error=True)]}
    body["chat_template_kwargs"] = {"preserve_thinking": True}
    text = prompt(roomy, Messages, **body)
    assert text.count("<tool_response>\nNo file.") == text.count("\nError: No file.") == 1
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    cleared = prompt(roomy, Messages, **body, context_management={"edits": [edit]})
    assert cleared == text.replace("Thought 1", "") != text


def ten_turns(agent, api):
    """Each turn adds an answer with its reasoning and a call, the result, and a system note."""
    asked = {"seed": 1, "thinking_token_budget": 9, "max_tokens": 32000}
    history = [{"role": "user", "content": "Count the files. " * 9}]
    for turn in range(10):
        result = f"File {turn}. " * 9
        if api == CHAT:
            tool = {"type": "function", "function": function("f")}
            reply = agent.ask(CHAT, messages=history, tools=[tool], tool_choice=tool, **asked)
            said = reply["choices"][0]["message"]
            usage = reply["usage"]
            yield usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
            answered = {"tool_call_id": said["tool_calls"][0]["id"], "content": result}
            history += [said, {"role": "tool", **answered}]
        elif api == RESPONSES:
            tool = function("f")
            reply = agent.ask(api, input=history, tools=[tool], tool_choice=tool, **asked)
            usage = reply["usage"]
            yield usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
            answered = {"call_id": reply["output"][-1]["call_id"], "output": result}
            history += [*reply["output"], {"type": "function_call_output", **answered}]
        else:
            tools = [{"name": "f", "input_schema": function("f")["parameters"]}]
            choice = {"type": "tool", "name": "f"}
            reply = agent.ask(api, messages=history, tools=tools, tool_choice=choice, **asked)
            cached = reply["usage"]["cache_read_input_tokens"]
            yield reply["usage"]["input_tokens"] + cached, cached
            answered = {"tool_use_id": reply["content"][-1]["id"], "content": result}
            history += [
                {"role": "assistant", "content": reply["content"]},
                {"role": "user", "content": [{"type": "tool_result", **answered}]},
            ]
        history.append({"role": "system", "content": f"{9 - turn} turns are left."})


@pytest.mark.parametrize("api", [CHAT, RESPONSES, MESSAGES])
def test_each_turn_of_an_agent_reads_at_most_128_old_tokens_again(agent, api):
    lengths, cached = zip(*ten_turns(agent, api), strict=True)
    assert max(before - hit for before, hit in zip(lengths, cached[1:], strict=False)) <= 128


def test_an_answer_ends_with_the_context_whatever_its_limit(served):
    asked = {"max_tokens": 32000, "ignore_eos": True, "seed": 1}
    long = [{"role": "user", "content": "z" * (LIMIT - 9)}]
    reply = served.ask(CHAT, messages=long, **asked)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == (
        "length",
        LIMIT,
    )
    assert served.ask(RESPONSES, input=long, **asked)["status"] == "incomplete"
    limits = {32000: "model_context_window_exceeded", 7: "max_tokens", 2: "max_tokens"}
    for limit, reason in limits.items():
        reply = served.ask(MESSAGES, messages=long, **asked | {"max_tokens": limit})
        assert reply["stop_reason"] == reason


def test_a_prompt_can_be_truncated(served):
    def kept(path, **body):
        reply = served.ask(path, max_tokens=1, return_token_ids=True, **body)
        return reply.get("prompt_token_ids") or reply["choices"][0]["prompt_token_ids"]

    long = "0123456789" * LIMIT
    assert kept(COMPLETIONS, prompt=long, truncate_prompt_tokens=3) == list(b"789")
    right = {"truncate_prompt_tokens": 3, "truncation_side": "right"}
    assert kept(COMPLETIONS, prompt=list(long.encode()), **right) == list(b"012")
    ids = kept(CHAT, messages=[{"role": "user", "content": long}], truncate_prompt_tokens=-1)
    assert (len(ids), ids[-2]) == (LIMIT - 1, ord("9"))


def test_responses_give_the_log_probabilities_of_a_chat(agent):
    asked = {"seed": 1, "enable_thinking": False, "top_logprobs": 2, "max_tokens": 5}
    chat = agent.ask(CHAT, messages=HELLO, logprobs=True, **asked)["choices"][0]
    whole = Response.model_validate(response(agent, input=HELLO, stream=True, **asked))
    assert whole.output[0].content[0].to_dict()["logprobs"] == chat["logprobs"]["content"]


def test_thinking_and_its_effort_can_be_set_at_the_top(rig):
    source = "{{ enable_thinking }} {{ reasoning_effort }}"
    llm = LLM(rig.folder, chat_template=source, **rig.sizes)
    reader = RequestReader(llm, ["m"], effort_map={"high": "low"})
    body = {"messages": HELLO, "output_config": {"effort": "high"}}
    for more, expected in [({}, "True low"), ({"enable_thinking": False}, "False low")]:
        (rendered,) = reader.chat(Messages.model_validate(body | more).as_chat()).prompts
        assert rendered["prompt"] == expected


@pytest.mark.parametrize("origins", [[], ["http://localhost:3000"]])
def test_only_pages_of_the_allowed_origins_may_call(speaker, origins):
    def allowed(served, origin):
        asks = {"origin": origin, "access-control-request-method": "POST"}
        key = {"origin": origin, "authorization": "Bearer one"}
        replies = served.options(CHAT, headers=asks), served.get("/version", headers=key)
        assert replies[1].json() == {"version": __version__}
        return {reply.headers.get("access-control-allow-origin") for reply in replies}

    with Served(speaker, keys=["one"], origins=origins) as served:
        assert allowed(served, "http://localhost:3000") == set(origins or [None])
        assert allowed(served, "http://localhost:4000") == {None}
