"""Tokenizes text, chats and the output of `mtp-jax batch` into examples to train on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mtp_jax.errors import InputError, located
from mtp_jax.records.columns import ListLike, normalize_name
from mtp_jax.records.layout import Layout
from mtp_jax.records.prompts import as_row, chat_in
from mtp_jax.records.source import encoding_fault
from mtp_jax.text.frontend import Frontend
from mtp_jax.utils.json_fields import optional_object, require_objects

COLUMNS = ("token_ids", "messages", "conversations", "text", "completion")
"""A CSV file's header is recognised by one of these columns."""

_MAX_RECORD_TOKENS = 1 << 24
_PASSAGE_CHARACTERS = 1 << 18  # A plain text is tokenized in passages of about this size.


@dataclass(frozen=True)
class Example:
    tokens: list[int]
    prompt_length: int  # Nothing is drafted inside a prompt, so these tokens are not trained on.


class ExampleReader:
    """Reads examples of at most `length` tokens. `column` is the one that the user named, if any.

    A text is split into several examples, whereas an answer is truncated. The reader counts the
    examples that it has truncated, and those that it has skipped as failed or too short.
    """

    def __init__(self, frontend: Frontend, length: int, column: str | None) -> None:
        self._frontend = frontend
        self._length = length
        self._column = column
        self.truncated = 0
        self.skipped = 0

    def read(self, layout: Layout) -> Iterator[Example]:
        if layout.format == "text":
            for passage in _passages(layout):
                yield from self._from_text(passage)
            return
        for record in layout:
            with located(record.place(layout.source)):
                if record.fault:
                    raise InputError(record.fault)
                examples = self._from_row(as_row(record.value, self._column or "text"))
            for example in examples:
                tokens = example.tokens[: self._length]
                if len(tokens) < max(example.prompt_length, 1) + 2:
                    self.skipped += 1
                    continue
                if len(tokens) < len(example.tokens):
                    self.truncated += 1
                yield Example(tokens, example.prompt_length)

    def _from_row(self, row: Mapping[str, Any]) -> list[Example]:
        if self._column:
            wanted = normalize_name(self._column)
            value = next((row[name] for name in row if normalize_name(name) == wanted), None)
            value = chat_in(value, answered=True)
            if isinstance(value, str):
                return self._from_text(value)
            return [self._from_chat(value, row)]
        if row.get("error") and "line" in row:  # A row that `mtp-jax batch` could not answer.
            self.skipped += 1
            return []
        if row.get("token_ids") is not None:
            later_turns = require_objects("later_turns", row.get("later_turns") or [])
            return [self._from_token_ids(turn) for turn in [row, *later_turns]]
        if chat := row.get("messages") or row.get("conversations"):
            return [self._from_chat(chat_in(chat, answered=True), row)]
        if isinstance(row.get("prompt"), ListLike):  # It may be a chat, which is no text.
            row = {**row, "prompt": chat_in(row["prompt"], answered=True)}
        if isinstance(row.get("prompt"), str) and isinstance(row.get("completion"), str):
            prompt = self._encode(row["prompt"])
            return [Example(prompt + self._encode(row["completion"], templated=True), len(prompt))]
        if isinstance(row.get("text"), str):
            return self._from_text(row["text"])
        raise InputError(
            "it has no token_ids, messages, text, or prompt and completion; name one of "
            f"{list(row)!r:.200} with --text-column"
        )

    def _from_token_ids(self, turn: Mapping[str, Any]) -> Example:
        prompt = self._frontend.check_ids(turn.get("prompt_token_ids") or [])
        answer = self._frontend.check_ids(turn.get("token_ids"))
        return Example(prompt + answer, len(prompt))

    def _from_chat(self, messages: Any, row: Mapping[str, Any]) -> Example:
        """Everything after the first prompt is trained on, later questions included.

        The later answers cannot be told apart reliably, because a template may rewrite earlier
        turns as the chat grows.
        """
        variables = {"tools": row.get("tools"), **optional_object(row, "chat_template_kwargs")}

        def render(messages: Any, *, add_generation_prompt: bool) -> list[int]:
            settings = variables | {"add_generation_prompt": add_generation_prompt}
            template = self._frontend.chat_template
            _, ids = template.render(messages, _MAX_RECORD_TOKENS, settings, "limit")
            return ids

        tokens = render(messages, add_generation_prompt=False)  # This also checks the messages.
        roles = [message["role"] for message in messages]
        if "assistant" not in roles[1:]:
            raise InputError("the chat has no answer; `mtp-jax batch` can generate the model's own")
        prompt = render(messages[: roles.index("assistant", 1)], add_generation_prompt=True)
        return Example(tokens, len(prompt))

    def _from_text(self, text: str) -> list[Example]:
        tokens = self._encode(text)
        starts = range(0, len(tokens) - 2, self._length)
        return [Example(tokens[start : start + self._length], 0) for start in starts]

    def _encode(self, text: str, *, templated: bool = False) -> list[int]:
        tokenizer = self._frontend.need_tokenizer("training on text")
        ids = tokenizer.encode(text, _MAX_RECORD_TOKENS, "limit", templated=templated)
        return self._frontend.check_ids(ids)


def _passages(layout: Layout) -> Iterator[str]:
    passage = ""
    for number, line in enumerate(layout.source.lines(), 1):
        if fault := encoding_fault(line):
            raise InputError(f"{layout.source}, line {number} is {fault}")
        passage += line
        if len(passage) >= _PASSAGE_CHARACTERS:
            yield passage
            passage = ""
    yield passage
