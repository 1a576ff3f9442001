"""Turns a row of a file into a prompt and its sampling parameters, for a given model."""

from collections.abc import Mapping
from typing import Any

from mtp_jax.errors import InputError, require_int
from mtp_jax.llm import LLM, engine_of
from mtp_jax.records.columns import OPENAI_PARAMETERS, PARAMETERS
from mtp_jax.records.prompts import read_prompt
from mtp_jax.records.rows import Row, RowOptions
from mtp_jax.sampling.structured import StructuredOutputsParams, states_form
from mtp_jax.text.frontend import Prompt
from mtp_jax.text.reply import ReplyParser

DEFAULT_MAX_TOKENS = 512
"""The limit that applies unless a row, a flag or the generation config gives another."""

_SYSTEM_ROLES = ("system", "developer")


class RequestBuilder:
    """Each method raises InputError if the row is malformed."""

    def __init__(self, llm: LLM, options: RowOptions) -> None:
        self._llm = llm
        self._options = options
        # A bad generation config must be reported here, once, and not as an error of every row.
        llm.get_default_sampling_params()
        self._defaults = {
            "max_tokens": DEFAULT_MAX_TOKENS,
            "temperature": 1.0,
            **engine_of(llm).frontend.sampling_defaults,
            **options.sampling,
        }

    def parameters(self, row: Row) -> dict[str, Any]:
        """Return the row's arguments for `SamplingParams`.

        The row's own values override the flags, which override the generation config.
        """
        nested = row.columns.get("sampling_params") or {}
        if not isinstance(nested, Mapping):
            raise InputError(f"sampling_params must be an object, not {nested!r:.60}")
        if unknown := nested.keys() - PARAMETERS - OPENAI_PARAMETERS:
            raise InputError(f"sampling_params has no parameter {min(unknown, key=str)!r:.60}")
        given = {
            name: value
            for name, value in [*nested.items(), *row.columns.items()]
            if value is not None and not (value == "" and name in OPENAI_PARAMETERS)
        }
        own = {name: value for name, value in given.items() if name in PARAMETERS}
        if "max_completion_tokens" in given:  # As in OpenAI's API, it overrides `max_tokens`.
            limit = given["max_completion_tokens"]
            own["max_tokens"] = require_int("max_completion_tokens", limit, 1)
        if not states_form(given):
            given["structured_outputs"] = self._defaults.get("structured_outputs")
        if structured := StructuredOutputsParams.from_request(given):
            own["structured_outputs"] = structured
        defaults = {name: x for name, x in self._defaults.items() if name != "structured_outputs"}
        return defaults | {"seed": row.seed} | own

    def parser(self, row: Row, prompt: str | None) -> ReplyParser | None:
        """The parser for one answer to the row, if that is a chat."""
        kind, _ = read_prompt(row.columns, self._options.prompt_column)
        if kind == "prompt_token_ids" or (kind == "prompt" and not self._chats_by_default):
            return None
        nested = row.columns.get("sampling_params") or {}
        choice = row.columns.get("tool_choice") or nested.get("tool_choice")
        return ReplyParser(prompt, None if choice == "none" else row.columns.get("tools"))

    @property
    def _chats_by_default(self) -> bool:
        return self._options.chat or self._options.system is not None

    def first_prompt(self, row: Row) -> tuple[Prompt, list[str]]:
        """Return the prompt of the row's first turn, and the user's message in every turn.

        The list is empty unless the row has a `turns` column.
        """
        kind, value = read_prompt(row.columns, self._options.prompt_column)
        if kind == "prompt_token_ids":
            return {kind: value}, []
        if kind == "messages":
            return self.chat_prompt(row, value), []
        if kind == "turns":
            if not (isinstance(value, list) and value and all(isinstance(x, str) for x in value)):
                raise InputError(f"turns must be a list of texts, not {value!r:.60}")
            return self.chat_prompt(row, [message("user", value[0])]), value
        if not isinstance(value, str):
            raise InputError(f"a prompt must be text, messages or token ids, not {value!r:.60}")
        if not value:
            raise InputError("the prompt is empty")
        if self._chats_by_default:
            return self.chat_prompt(row, [message("user", value)]), []
        return value, []

    def chat_prompt(self, row: Row, messages: Any, *, add_generation_prompt: bool = True) -> Prompt:
        """Apply the chat template to `messages`, with the row's tools and template variables."""
        own_variables = row.columns.get("chat_template_kwargs") or {}
        if not isinstance(own_variables, Mapping):
            raise InputError(f"chat_template_kwargs must be an object, not {own_variables!r:.60}")
        return self._llm.chat_prompt(
            self._with_system_message(messages),
            add_generation_prompt=add_generation_prompt,
            tools=row.columns.get("tools"),
            chat_template_kwargs={**self._options.chat_template_kwargs, **own_variables},
        )

    def _with_system_message(self, messages: Any) -> Any:
        """Put `--system` first, unless the chat has a system message or is malformed."""
        system = self._options.system
        if system is None or not isinstance(messages, list) or not messages:
            return messages
        if isinstance(messages[0], Mapping) and messages[0].get("role") in _SYSTEM_ROLES:
            return messages
        return [message("system", system), *messages]


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
