"""Text, chats and the output of `mtp-jax batch`, as the tokens that the head is trained on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mtp_jax.errors import InputError, located
from mtp_jax.records.columns import folded
from mtp_jax.records.layout import Layout
from mtp_jax.records.prompts import as_row
from mtp_jax.records.source import undecoded
from mtp_jax.text.frontend import Frontend

COLUMNS = ("token_ids", "messages", "text", "completion")
_LONGEST = 1 << 24  # Tokens in one record.
_PASSAGE = 1 << 18  # Characters of a plain text that are tokenized at once.


@dataclass(frozen=True)
class Example:
    tokens: list[int]
    given: int  # So many are a prompt, which no draft is made for.


class Examples:
    """A text is cut into pieces of `length` tokens, and an answer keeps only its first."""

    def __init__(self, frontend: Frontend, length: int, column: str | None) -> None:
        self._frontend = frontend
        self._length = length
        self._column = column
        self.cut = self.left_out = 0

    def read(self, layout: Layout) -> Iterator[Example]:
        if layout.format == "text":
            for passage in _passages(layout):
                yield from self._text(passage)
            return
        for record in layout:
            with located(record.place(layout.source)):
                if record.fault:
                    raise InputError(record.fault)
                examples = list(self._row(as_row(record.value, self._column or "text")))
            for example in examples:
                tokens = example.tokens[: self._length]
                if len(tokens) < max(example.given, 1) + 2:
                    self.left_out += 1
                else:
                    self.cut += len(tokens) < len(example.tokens)
                    yield Example(tokens, example.given)

    def _row(self, row: Mapping[str, Any]) -> Iterator[Example]:
        frontend = self._frontend
        if self._column:
            value = next((x for key, x in row.items() if folded(key) == folded(self._column)), None)
            yield from self._text(value) if isinstance(value, str) else [self._chat(value, row)]
        elif row.get("error") and "line" in row:  # A row that the batch could not answer.
            self.left_out += 1
        elif row.get("token_ids") is not None:
            for turn in [row, *(row.get("later_turns") or ())]:
                prompt = frontend.check_ids(turn.get("prompt_token_ids") or [])
                yield Example(prompt + frontend.check_ids(turn["token_ids"]), len(prompt))
        elif row.get("messages"):
            yield self._chat(row["messages"], row)
        elif isinstance(row.get("prompt"), str) and isinstance(row.get("completion"), str):
            prompt = self._encode(row["prompt"])
            yield Example(prompt + self._encode(row["completion"], templated=True), len(prompt))
        elif isinstance(row.get("text"), str):
            yield from self._text(row["text"])
        else:
            raise InputError(
                "it has no token_ids, messages, text, or prompt and completion; name one of "
                f"{list(row)!r:.200} with --text-column"
            )

    def _chat(self, messages: Any, row: Mapping[str, Any]) -> Example:
        """All that follows the first prompt counts, since a template may rewrite earlier turns."""
        variables = {"tools": row.get("tools"), **(row.get("chat_template_kwargs") or {})}

        def rendered(messages: Any, opening: bool) -> list[int]:
            settings = variables | {"add_generation_prompt": opening}
            return self._frontend.chat_template.render(messages, _LONGEST, settings, "limit")[1]

        tokens = rendered(messages, False)
        roles = [message["role"] for message in messages]
        if "assistant" not in roles[1:]:
            raise InputError("the chat has no answer; `mtp-jax batch` makes the model's own")
        return Example(tokens, len(rendered(messages[: roles.index("assistant", 1)], True)))

    def _text(self, text: str) -> Iterator[Example]:
        tokens = self._encode(text)
        for start in range(0, len(tokens) - 2, self._length):
            yield Example(tokens[start : start + self._length], 0)

    def _encode(self, text: str, *, templated: bool = False) -> list[int]:
        tokenizer = self._frontend.need_tokenizer("training on text")
        return self._frontend.check_ids(
            tokenizer.encode(text, _LONGEST, "limit", templated=templated)
        )


def _passages(layout: Layout) -> Iterator[str]:
    passage = ""
    for number, line in enumerate(layout.source.lines(), 1):
        if fault := undecoded(line):
            raise InputError(f"{layout.source}, line {number} is {fault}")
        if len(passage := passage + line) >= _PASSAGE:
            yield passage
            passage = ""
    yield passage
