"""The bodies of requests. A field that could change an answer is either obeyed or refused."""

import dataclasses
import json
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, NotRequired, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WrapValidator,
    create_model,
    model_validator,
    with_config,
)
from typing_extensions import TypedDict

from mtp_jax import SamplingParams
from mtp_serve.errors import ApiError
from mtp_serve.limits import (
    MAX_MESSAGES,
    MAX_N,
    MAX_SAMPLES,
    MAX_STOP_CHARACTERS,
    MAX_STOPS,
    MAX_TOKENIZED,
    MAX_TOOLS,
)
from mtp_serve.tools import Toolbox

# These fields are ignored, since they cannot change an answer.
_IGNORED = {
    # They concern accounts, billing, routing, storage or a provider's cache.
    *("access_programs", "betas", "billing_policy", "cache_control", "client_metadata"),
    *("diagnostics", "inference_geo", "metadata", "prediction", "priority", "prompt_cache_key"),
    *("prompt_cache_options", "prompt_cache_retention", "request_id", "safety_identifier"),
    *("server_timeout_minutes", "service_tier", "speed", "storage_routing", "store", "user"),
    *("user_profile_id", "workspace_id"),
    # They concern images, hosted tools or a provider's refusals, none of which occur here.
    *("container", "fallback_credit_token", "fallbacks", "image", "max_tool_calls", "mcp_servers"),
    "web_search_options",
    "guided_decoding_backend",
    "spaces_between_special_tokens",  # Byte-level tokenizers put none, whatever it says.
}
# These fields are not supported, but are accepted with the values that switch them off.
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    "background": [False],
    "bad_words": [[]],
    "best_of": [1],
    "context_management": [[]],
    "continue_final_message": [False],
    "echo": [False],
    "functions": [[]],
    "length_penalty": [1],
    "modalities": [["text"]],
    "parallel_tool_calls": [True, False],
    "response_format": [{"type": "text"}],
    "resumption": [{"type": "disabled"}],
    "suffix": [""],
    "truncation": ["disabled"],
    "use_beam_search": [False],
}
_STORED = {"background_options", "conversation", "previous_response_id", "resumption", "thread"}


def is_unset(name: object, value: object) -> bool:
    """Clients send a seed of -1 for a random one, which is how vLLM and llama.cpp read it."""
    return value is None or (name == "seed" and isinstance(value, int | float) and value == -1)


def _float_to_int(value: Any) -> Any:
    """Some clients write every number as a float, as in 20.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _keep_as_sent(value: Any, check: Any) -> Any:
    """Validate a tool but keep the original, since the order of its keys ends up in the prompt."""
    check(value)
    return value


T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
WITH_OTHER_FIELDS = with_config(extra="ignore")
"""For the items of a conversation, which clients send back with their ids, statuses and hints."""
AS_SENT = WrapValidator(_keep_as_sent)
_FROM_FLOAT = BeforeValidator(_float_to_int)
Count = Annotated[int, Field(ge=0, lt=2**31), _FROM_FLOAT]
TopCount = Annotated[int, Field(ge=0, le=20), _FROM_FLOAT]
Ids = Many[Annotated[int, Field(ge=0)]]
NonEmpty = Annotated[str, Field(min_length=1)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[Many[Stop], Field(max_length=MAX_STOPS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
Json = dict[str, Any]
Tools = Annotated[Many[Json], Field(max_length=MAX_TOOLS)]


@with_config(extra="allow")
class Message(TypedDict):
    role: str
    content: NotRequired[str | Many[dict[str, Any]] | None]
    tool_calls: NotRequired[Many[dict[str, Any]] | None]


Messages = Annotated[Many[Message], Field(max_length=MAX_MESSAGES)]


@with_config(extra="allow")
class Function(TypedDict):
    name: str
    parameters: NotRequired[dict[str, Any] | None]


@with_config(extra="allow")
class Tool(TypedDict):
    function: NotRequired[Function]


class StreamOptions(BaseModel, strict=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(BaseModel):
    """A field that `is_unset` counts as left out."""

    model_config = ConfigDict(strict=True, extra="forbid")
    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        kept = {}
        for name, value in body.items():
            # A body from a CSV or Parquet batch can hold things that no JSON text can.
            if not isinstance(name, str):
                raise ApiError(400, f"the body's keys must be text, not {name!r:.60}")
            is_known = name in cls.model_fields
            neutral = not is_known and value in _NEUTRAL_VALUES.get(name, ())
            if is_unset(name, value) or neutral or name in _IGNORED:
                continue
            if not is_known:
                advice = "; this server stores no responses, so send the whole conversation"
                cause = f"{name:.60} is not a supported parameter{advice * (name in _STORED)}"
                raise ApiError(400, cause, name[:60])
            try:
                json.dumps([name, value], ensure_ascii=False).encode()
            except TypeError:
                raise ApiError(
                    400, f"{name:.60} holds a value that is not JSON", name[:60]
                ) from None
            except (UnicodeError, RecursionError) as error:
                fault = "a lone surrogate" if isinstance(error, UnicodeError) else "too many levels"
                raise ApiError(400, f"{name:.60} holds {fault}", name[:60]) from None
            kept[name] = value
        return kept


def _annotation(parameter: dataclasses.Field[Any]) -> Any:
    """The pydantic type of a field of `SamplingParams`, with the bounds that it declares."""
    bounds = parameter.metadata["bounds"]
    if parameter.type in (int, int | None):
        return Annotated[
            int, Field(ge=bounds["ge"], lt=bounds.get("le", 2**31 - 1) + 1), _FROM_FLOAT
        ]
    if parameter.type in (float, float | None):
        return Annotated[float, Field(**bounds)]
    return Any if parameter.name == "structured_outputs" else parameter.type


def _sampling_params_model() -> type[Body]:
    """A body with an optional field for each sampling parameter."""
    fields: dict[str, Any] = {}
    for parameter in dataclasses.fields(SamplingParams):
        # The two routes give `logprobs` different meanings, so each declares its own.
        if parameter.metadata["in_requests"] and parameter.name != "logprobs":
            fields[parameter.name] = (_annotation(parameter) | None, None)
    return create_model("SamplingParams", __base__=Body, **fields)


if TYPE_CHECKING:
    _SamplingParams = Body
else:
    _SamplingParams = _sampling_params_model()


class Sampling(_SamplingParams):
    """The sampling parameters. Those that are left out come from the checkpoint.

    Only the ones whose limits differ from those of `SamplingParams` are declared again here.
    """

    n: Annotated[int, Field(ge=1, le=MAX_N), _FROM_FLOAT] = 1
    max_tokens: Count | None = None  # With `echo`, 0 asks only for the prompt's scores.
    stop: Stop | Stops | None = None
    stop_token_ids: Annotated[Ids, Field(max_length=MAX_STOPS)] | None = None
    # Outside these bounds a logit could overflow.
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    logit_bias: Annotated[dict[str, float], Field(fail_fast=True)] | None = None
    structured_outputs: Json | None = None
    bad_words: Many[str] | None = None
    allowed_token_ids: Ids | None = None
    prompt_logprobs: TopCount | None = None
    skip_special_tokens: bool | None = None


class Generation(Sampling):
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: NonEmpty | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1), _FROM_FLOAT] | None = None
    truncation_side: Literal["left", "right"] = "left"
    # `StructuredOutputsParams.from_request` reads and checks these.
    response_format: Json | None = None
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = None
    guided_json_object: bool | None = None
    guided_whitespace_pattern: str | None = None


class Templated(Body):
    tools: Annotated[Many[Annotated[Tool, AS_SENT]], Field(max_length=MAX_TOOLS)] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    functions: Annotated[Many[Annotated[Function, AS_SENT]], Field(max_length=MAX_TOOLS)] = []
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @cached_property
    def toolbox(self) -> Toolbox:
        older = [{"type": "function", "function": function} for function in self.functions]
        tools: list[Any] = [*(self.tools or ()), *older]
        return Toolbox(tools)


class Completion(Generation):
    prompt: str | Ids | Annotated[Many[str] | Many[Ids], Field(max_length=MAX_SAMPLES)]
    echo: bool = False
    logprobs: TopCount | None = None
    add_special_tokens: bool = True


class Chat(Generation, Templated):
    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    function_call: Literal["auto", "none"] | Json | None = None  # The older `tool_choice`.
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    add_special_tokens: Literal[False] = False

    @property
    def has_older_calls(self) -> bool:
        """A request with `functions` expects one call, as `function_call`."""
        return bool(self.functions and not self.tools)

    @cached_property
    def calling(self) -> Json:
        """The fields about tools, as they would be if all of those were plain functions."""
        return {
            "tools": self.toolbox.callable,
            "tool_choice": self.toolbox.choice(self.function_call or self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls and not self.has_older_calls,
        }


class Translated(Sampling):
    """The body of another API, which is answered as a chat. It takes the chat's extensions too."""

    n: Literal[1] = 1
    prompt_logprobs: None = None
    stream: bool = False
    cache_salt: NonEmpty | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: Json | None = None

    def chat_with(self, toolbox: Toolbox, **fields: Any) -> Chat:
        """The fields have been validated. Those that are None stand for ones that were left out."""
        shared = self.model_fields_set & Translated.model_fields.keys()
        given = {name: getattr(self, name) for name in shared}
        given |= {name: value for name, value in fields.items() if value is not None}
        chat = Chat.model_construct(**given)
        chat.toolbox = toolbox
        return chat


class Tokenize(Templated):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Detokenize(Body):
    tokens: Annotated[Ids, Field(max_length=MAX_TOKENIZED)]
