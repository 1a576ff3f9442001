"""What a request may hold. Nothing that could change an answer is passed over in silence."""

import dataclasses
import json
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

MAX_BODY_BYTES = 16 << 20
MAX_MESSAGES = 16384
MAX_N = 128
MAX_SAMPLES = 1024  # In one request: its prompts times `n`.
MAX_STOPS = 128
MAX_TOKENIZED = 1 << 20

# These cannot change an answer.
_IGNORED = {
    *("metadata", "prediction", "priority", "prompt_cache_key", "prompt_cache_retention"),
    *("request_id", "safety_identifier", "service_tier", "store", "user"),
    "spaces_between_special_tokens",  # Byte-level tokenizers put none, whatever it says.
}
# These are not supported, but clients send them with values that ask for nothing.
_HARMLESS: dict[str, list[Any]] = {
    "bad_words": [[]],
    "best_of": [1],
    "continue_final_message": [False],
    "echo": [False],
    "functions": [[]],
    "length_penalty": [1],
    "modalities": [["text"]],
    "parallel_tool_calls": [True, False],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "use_beam_search": [False],
}


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_sent(value: Any, check: Any) -> Any:
    """A template writes a tool's keys in the order in which they came."""
    check(value)
    return value


T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
_WHOLE = BeforeValidator(_whole)
Count = Annotated[int, Field(ge=0, lt=2**31), _WHOLE]
TopCount = Annotated[int, Field(ge=0, le=20), _WHOLE]
Ids = Many[Annotated[int, Field(ge=0)]]
Filled = Annotated[str, Field(min_length=1)]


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
    type: NotRequired[Literal["function"]]
    function: Function


class StreamOptions(BaseModel, strict=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(BaseModel):
    """A null stands for a field that was left out."""

    model_config = ConfigDict(strict=True, extra="forbid")
    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        kept = {}
        for name, value in body.items():
            try:
                json.dumps([name, value], ensure_ascii=False).encode()
            except (UnicodeError, RecursionError) as error:
                fault = "a lone surrogate" if isinstance(error, UnicodeError) else "too many levels"
                raise ApiError(400, f"{name:.60} holds {fault}", name[:60]) from None
            idle = name not in cls.model_fields and value in _HARMLESS.get(name, ())
            if not (value is None or idle or name in _IGNORED):
                kept[name] = value
        return kept


def _annotation(parameter: dataclasses.Field[Any]) -> Any:
    """The pydantic type of a field of `SamplingParams`, with the bounds that it declares."""
    bounds = parameter.metadata["bounds"]
    if parameter.type in (int, int | None):
        return Annotated[int, Field(ge=bounds["ge"], lt=bounds.get("le", 2**31 - 1) + 1), _WHOLE]
    if parameter.type in (float, float | None):
        return Annotated[float, Field(**bounds)]
    return parameter.type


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

    n: Annotated[int, Field(ge=1, le=MAX_N), _WHOLE] = 1
    max_tokens: Count | None = None  # With `echo`, 0 asks only for the prompt's scores.
    stop: Filled | Annotated[Many[Filled], Field(max_length=MAX_STOPS)] | None = None
    stop_token_ids: Annotated[Ids, Field(max_length=MAX_STOPS)] | None = None
    # Outside these bounds a logit could overflow.
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    logit_bias: dict[str, float] | None = None
    prompt_logprobs: TopCount | None = None


class Generation(Sampling):
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: Filled | None = None


class Templated(Body):
    tools: Many[Annotated[Tool, WrapValidator(_as_sent)]] | None = None
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] | None = None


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
    tool_choice: Literal["auto", "none"] = "auto"  # The others need a grammar.
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    add_special_tokens: Literal[False] = False


class Tokenize(Templated):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Detokenize(Body):
    tokens: Annotated[Ids, Field(max_length=MAX_TOKENIZED)]
