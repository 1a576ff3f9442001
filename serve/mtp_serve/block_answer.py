"""What `/v1/responses` and `/v1/messages` share: a chat's reply as blocks, sent as named events.

The blocks are the reasoning, the text and then each tool call. A whole answer is what its stream
would have added up to.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from mtp_jax import LLM
from mtp_serve import schema
from mtp_serve.answers import Delta, Json, Results
from mtp_serve.chat_answer import ChatAnswer

Kind = Literal["reasoning", "content", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # Of its text, or of a call's arguments.

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockAnswer(ChatAnswer, ABC):
    """A subclass writes the events. Calls wait for the end, since text may come between them."""

    end_of_stream = ""

    def __init__(self, body: schema.Chat, model: str, llm: LLM) -> None:
        super().__init__(body, model, llm)
        self._blocks: list[Block] = []
        self._waiting_calls: list[Json] = []
        self._token_ids: list[int] = []
        self._whole: Json = {}

    def whole(self, results: Results) -> Json:
        for _ in self.chunks(results):
            pass
        return self._whole

    def chunks(self, results: Results) -> Iterator[Json]:
        for delta in self._deltas(results):
            self._token_ids += delta.output.token_ids
            if delta.first:
                yield from self._begin(self._usage(results))
            parts = self._message_parts(delta)
            self._waiting_calls += parts.get("tool_calls", ())
            kinds: tuple[Kind, ...] = "reasoning", "content"
            for kind in filter(parts.__contains__, kinds):
                if not self._blocks or self._blocks[-1].kind != kind:
                    yield from self._next_block(Block(len(self._blocks), kind))
                yield from self._extend(parts[kind])
            if delta.output.finish_reason:
                yield from self._finish(delta, self._usage(results))

    def _finish(self, delta: Delta, usage: Json) -> Iterator[Json]:
        for call in self._waiting_calls:
            function = call["function"]
            block = Block(len(self._blocks), "call", call["id"], function["name"])
            yield from self._next_block(block)
            yield from self._extend(function["arguments"])
        if self._blocks:
            yield from self._close(self._blocks[-1])
        self._whole = self._final(delta, usage)
        yield from self._end(self._whole)

    def _next_block(self, block: Block) -> Iterator[Json]:
        if self._blocks:
            yield from self._close(self._blocks[-1])
        self._blocks.append(block)
        yield from self._open(block)

    def _extend(self, text: str) -> Iterator[Json]:
        self._blocks[-1].pieces.append(text)
        yield self._grow(self._blocks[-1], text)

    @abstractmethod
    def _begin(self, usage: Json) -> Iterator[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grow(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _final(self, delta: Delta, usage: Json) -> Json:
        """The whole answer. `usage` is in the form of a chat's."""

    @abstractmethod
    def _end(self, whole: Json) -> Iterator[Json]: ...
