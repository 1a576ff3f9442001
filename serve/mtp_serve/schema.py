"""What a request may hold. Nothing that could change an answer is passed over in silence."""

import json
from typing import Annotated, Any, Literal, NotRequired, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WrapValidator,
    model_validator,
    with_config,
)
from typing_extensions import TypedDict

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
Penalty = Annotated[float, Field(ge=-2, le=2)]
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


class Sampling(Body):
    """These are `SamplingParams`' own. The defaults come from the checkpoint."""

    n: Annotated[int, Field(ge=1, le=MAX_N), _WHOLE] = 1
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31), _WHOLE] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), _WHOLE] | None = None
    stop: Filled | Annotated[Many[Filled], Field(max_length=MAX_STOPS)] | None = None
    stop_token_ids: Annotated[Ids, Field(max_length=MAX_STOPS)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    # Further out, a logit could overflow.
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
