"""Checks rows against a checkpoint, without its weights, and makes an `Output` of each."""

import math
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress, dropwhile
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from mtp_jax.checkpoint.folder import read_config
from mtp_jax.constraints.vocabulary import Vocabulary
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError, located, require_choice
from mtp_jax.oracle.inputs.constraint import EngineConstraint
from mtp_jax.oracle.inputs.files import LocatedRecord, to_rows
from mtp_jax.oracle.inputs.request import (
    ENGINES,
    UNKNOWN,
    Conventions,
    Rules,
    Source,
    certain_end_tokens,
    check_sampling,
    parameters_of,
    seed_of,
    unmodelled,
)
from mtp_jax.oracle.inputs.routes import UNKNOWN_EXPERT, Routes, read_routes
from mtp_jax.sampling.logits import GREEDY_BELOW
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.text.frontend import Frontend
from mtp_jax.text.messages import with_results_in_order
from mtp_jax.utils.json_fields import JsonObject, optional_count, optional_object, require_list

_MAX_PERIOD = 1024
_MIN_REPEATS = 3
_MIN_LOOP_TOKENS = 24

_UNMODELLED = "The request has {:.200}, which may change the output and is not modelled here."
_NO_GRAMMAR = "The request's constraint cannot be followed here: {}"
_OTHER_GRAMMAR = (
    "Our reading of the request's constraint forbids token {}. The engine may ignore that field, "
    "or read the schema in another way."
)
_OTHER_PROMPT = (
    "The engine counted {} tokens in the prompt, and ours has {}. It may have used another chat "
    "template, or added a system prompt. Ask it for return_token_ids."
)
_OTHER_ORDER = (
    "The results of the tool calls are not in the calls' order, and engines differ on the prompt "
    "that this gives. Ask the engine for return_token_ids."
)
_LATE_SYSTEM = (
    "A system message follows other messages, and engines differ on the prompt that this gives. "
    "Ask the engine for return_token_ids."
)
_HIDDEN = (
    "The reply seems to leave out a part of the output, such as its reasoning: {}. Ask the engine "
    "for return_token_ids, and leave include_reasoning on."
)
_RETOKENISING_SLACK = 0.1  # By this share and an end token or two, a text's count may fall short.


class Replay(NamedTuple):
    """How an output's seed is turned into its tokens."""

    recipe: str  # A key of `seeds.RECIPES`.
    tokens: int  # It is trusted for so many, from the first.


@dataclass(frozen=True, eq=False)
class Output:
    id: str | int
    prompt: list[int]
    tokens: list[int]
    params: SamplingParams
    temperature_source: Source = Source.ROW
    logprobs: list[float] | None = None  # NaN at a token for which the engine gave none.
    finish_reason: str | None = None
    retokenised: bool = False  # The engine gave only text, so the tokens are our guess.
    engine: Conventions = UNKNOWN
    engine_source: Source = Source.NONE
    rules: Rules = UNKNOWN.rules  # Those of `engine`, as the request has changed them.
    filters_stated: bool = True  # Whether the row or the flags gave each that a server may set.
    seed: int | None = None  # That of the request.
    sample_index: int = 0  # Among the request's `n` samples.
    drafts: int | None = None  # How many the engine made, if it says.
    accepted_drafts: int = 0
    routes: Routes | None = None
    replay: Replay | None = None  # It is set once a recipe is found to fit.
    # False if we made the prompt from text or messages, and the reply does not count its tokens.
    prompt_confirmed: bool = True
    unknown: str | None = None  # Why it cannot be judged, as a sentence.
    constraint: EngineConstraint | None = None
    departure: int | None = None  # The first token that the constraint forbids in any engine.
    padding: int = 0  # How many tokens of padding were removed.
    row: Mapping[str, Any] = field(default_factory=dict)  # What it was read from.

    @property
    def greedy(self) -> bool:
        return self.params.temperature < GREEDY_BELOW or self.params.top_k == 1

    @property
    def parameters_source(self) -> Source:
        """A request's temperature does not settle its filters, which a server's flags may set."""
        if self.temperature_source != Source.ROW or self.greedy or self.filters_stated:
            return self.temperature_source
        return Source.ENGINE_DEFAULTS

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and the output together."""
        return len(self.prompt) + len(self.tokens)

    @property
    def can_be_scored(self) -> bool:
        return bool(self.tokens) and self.unknown is None

    @property
    def can_be_replayed(self) -> bool:
        """Engines differ on what a constraint allows, and on how they draw under one."""
        is_known = self.temperature_source in (Source.ROW, Source.FLAGS) and not self.retokenised
        is_free = self.constraint is None or self.engine.name == "mtp-jax"
        return self.seed is not None and not self.greedy and is_known and is_free

    @property
    def is_wholly_routed(self) -> bool:
        """Whether the engine gave every token's experts. A dense layer has none for any token."""
        if self.routes is None:
            return False
        is_known = self.routes[..., 0] != UNKNOWN_EXPERT
        return bool(is_known.any() and (is_known == is_known[0]).all())

    @property
    def is_determined(self) -> bool:
        """Whether it is known which token should come at each position."""
        return self.greedy or (self.replay is not None and self.replay.tokens >= len(self.tokens))


@dataclass(frozen=True)
class Loop:
    start: int
    period: int


def final_loop(tokens: list[int]) -> Loop | None:
    """Return the longest suffix that repeats one stretch of tokens, if there is such a suffix."""
    backwards = np.array(tokens[::-1])
    loops = []
    for period in range(1, min(len(tokens) // _MIN_REPEATS, _MAX_PERIOD) + 1):
        repeats = backwards[period:] == backwards[:-period]
        length = period + int(np.append(repeats, False).argmin())
        if length >= max(_MIN_REPEATS * period, _MIN_LOOP_TOKENS):
            loops.append(Loop(len(tokens) - length, period))
    return min(loops, key=lambda loop: loop.start, default=None)


class Reader:
    """Converts rows into checked outputs.

    Args:
        options: They name the checkpoint, and may limit the length of a sequence.
        flags: Sampling parameters for rows that do not state their own.
        prompt: The user's message, for rows that have no prompt.
        engine: The engine's name, for rows that do not show which it was.
    """

    def __init__(
        self,
        options: Options,
        flags: Mapping[str, Any],
        prompt: str | None = None,
        engine: str | None = None,
    ) -> None:
        check_sampling(flags)
        self._engine = None if engine is None else require_choice("engine", engine, ENGINES)
        folder = options.folder(weights=False)
        self.config = read_config(folder, options.hf_overrides)
        self.frontend = Frontend(folder, self.config.vocab_size, options.chat_template)
        self.folder = folder
        self.model = str(options.model or "the demo")
        self._vocabulary = Vocabulary(self.frontend)
        self.limit = options.max_model_len or self.config.context_length
        self._flags = flags
        self._prompt = prompt

    def outputs(self, records: Iterable[LocatedRecord]) -> tuple[list[Output], list[str]]:
        """Return the outputs, and a message for each record that holds an error instead."""
        outputs: list[Output] = []
        errors = []
        for place, row in to_rows(records):
            if row.get("error"):
                errors.append(f"{place} holds an error and no output: {row['error']!s:.200}")
                continue
            with located(place):
                outputs.append(self.output(row, len(outputs)))
        return outputs, errors

    def output(
        self, row: JsonObject, default_id: str | int, guess: Conventions | None = None
    ) -> Output:
        """Read a row. `guess` stands for its engine, if nothing names that."""
        name = row.get("id", default_id)
        if not isinstance(name, str | int):
            raise InputError(f"id must be text or an integer, not {name!r:.60}")
        finish_reason = row.get("finish_reason")
        if not isinstance(finish_reason, str | None):
            raise InputError(f"finish_reason must be text, not {finish_reason!r:.60}")

        engine, engine_source = self._engine_of(row, guess)
        used = parameters_of(row, self._flags, engine, self.frontend)
        output = Output(
            name,
            prompt=[],
            tokens=[],
            params=used.params,
            temperature_source=used.temperature_source,
            finish_reason=finish_reason,
            engine=engine,
            engine_source=engine_source,
            rules=used.rules,
            filters_stated=used.filters_stated,
            seed=seed_of(row, engine),
            drafts=optional_count(row, "num_draft_tokens"),
            accepted_drafts=optional_count(row, "num_accepted_draft_tokens") or 0,
            sample_index=optional_count(row, "choice_index") or 0,
            row=row,
        )
        if fields := [*unmodelled(row, engine), *used.unmodelled]:
            # Such a reply may have neither ids nor text, and its prompt may not render.
            with suppress(InputError):
                output = replace(output, tokens=self._tokens(row))
            return replace(output, unknown=_UNMODELLED.format(", ".join(map(str, fields))))

        prompt = self._without_left_padding(self.prompt(row), row, engine)
        retokenised = "token_ids" not in row
        padded = self._tokens(row)
        tokens = padded
        if engine.pads or engine is UNKNOWN:
            for ends in (certain_end_tokens(engine, self.frontend), self.frontend.end_tokens):
                tokens = self._without_padding(tokens, used.params, ends)
        length = len(prompt) + len(tokens)
        if length > self.limit:
            raise InputError(f"it has {length} tokens, more than max_model_len={self.limit}")

        counted = optional_count(row, "prompt_tokens")
        logprobs = None if retokenised else _read_logprobs(row.get("logprobs"), padded)
        given_prompt = row.get("prompt_token_ids", row.get("prompt"))
        output = replace(
            output,
            prompt=prompt,
            tokens=tokens,
            logprobs=logprobs and logprobs[: len(tokens)],
            retokenised=retokenised,
            prompt_confirmed=counted is not None or not isinstance(given_prompt, str | None),
            unknown=_missing_context(row, prompt, tokens),
            padding=len(padded) - len(tokens),
            routes=None if retokenised else read_routes(row, self.config, len(prompt), len(padded)),
        )
        return self._with_constraint(output) if output.unknown is None else output

    def _with_constraint(self, output: Output) -> Output:
        is_ours = output.engine.name == "mtp-jax" and not output.retokenised
        try:
            constraint = EngineConstraint.of(
                output.params, output.prompt, output.tokens, self._vocabulary, is_ours=is_ours
            )
        except InputError as error:
            return replace(output, unknown=_NO_GRAMMAR.format(error))
        departure = constraint and constraint.departure(output.tokens)
        if departure and not departure.is_proof:
            return replace(output, unknown=_OTHER_GRAMMAR.format(departure.position))
        position = departure.position if departure else None
        return replace(output, constraint=constraint, departure=position)

    def prompt(self, row: JsonObject) -> list[int]:
        """Return the ids of a row's prompt, which it may give as ids, as text or as messages."""
        given = row.get("prompt_token_ids", row.get("prompt"))
        if isinstance(given, str):
            _, ids = self.frontend.read_prompt(given, self.limit)
            return ids
        if given is not None:
            return self.frontend.read_ids(given, self.limit)
        if "messages" not in row and self._prompt is None:
            raise InputError(
                "it has no prompt_token_ids, prompt or messages; ask the engine for "
                "return_token_ids, or give --requests or --prompt"
            )
        messages = row.get("messages", self.messages_for(None))
        variables = {
            "add_generation_prompt": row.get("add_generation_prompt", True),
            "tools": row.get("tools"),
            **optional_object(row, "chat_template_kwargs"),
        }
        template = self.frontend.chat_template
        _, ids = template.render(messages, self.limit, variables, "max_model_len")
        return ids

    def messages_for(self, text: str | None) -> list[JsonObject]:
        """A conversation of this one message, or else of the one that was given for all rows."""
        return [{"role": "user", "content": self._prompt if text is None else text}]

    def _tokens(self, row: JsonObject) -> list[int]:
        if "token_ids" in row:
            return self.frontend.check_ids(row["token_ids"])
        text = row.get("text")
        if not isinstance(text, str):
            raise InputError(
                "it has neither token_ids nor its whole text; ask the engine for return_token_ids"
            )
        return self.frontend.need_tokenizer("text").encode(text, self.limit, templated=True)

    def _engine_of(self, row: JsonObject, guess: Conventions | None) -> tuple[Conventions, Source]:
        """Return the row's engine, and how it is known. A column `engine` may hold any label."""
        named = row.get("engine")
        if isinstance(named, str) and named in ENGINES:
            return ENGINES[named], Source.ROW
        if self._engine is None:
            return (guess, Source.BEST_FIT) if guess else (UNKNOWN, Source.NONE)
        is_chat = "messages" in row and self._engine == "sglang"
        return ENGINES["sglang-chat" if is_chat else self._engine], Source.FLAGS

    def _without_left_padding(
        self, prompt: list[int], row: JsonObject, engine: Conventions
    ) -> list[int]:
        if "attention_mask" in row:
            mask = require_list("attention_mask", row["attention_mask"])
            if len(mask) != len(prompt) or not any(mask):
                raise InputError("attention_mask must match the prompt, and keep some of it")
            return list(compress(prompt, mask))
        pads = self.frontend.pad_tokens if engine.pads else ()
        return list(dropwhile(lambda token: token in pads, prompt)) or prompt

    def _without_padding(
        self, tokens: list[int], params: SamplingParams, end_tokens: frozenset[int]
    ) -> list[int]:
        """Remove a run of one padding token that fills all the rest after the output's end."""
        ends = set(params.stop_token_ids or ())
        if not params.ignore_eos:
            ends |= end_tokens
        end = next((count for count, token in enumerate(tokens, 1) if token in ends), len(tokens))
        rest = set(tokens[end:])
        is_padding = len(rest) == 1 and rest <= self.frontend.pad_tokens | ends
        return tokens[:end] if is_padding else tokens


def _missing_context(row: JsonObject, prompt: list[int], tokens: list[int]) -> str | None:
    """Say so if the engine seems to have had other tokens before those that the row gives."""
    counted = optional_count(row, "prompt_tokens")
    if counted not in (None, len(prompt)):
        return _OTHER_PROMPT.format(counted, len(prompt))
    messages = None if {"prompt_token_ids", "prompt"} & row.keys() else row.get("messages")
    if messages and with_results_in_order(messages) != list(messages):
        return _OTHER_ORDER
    is_system = [message["role"] in ("system", "developer") for message in messages or ()]
    if is_system != sorted(is_system, reverse=True):
        return _LATE_SYSTEM
    if "token_ids" in row:
        return None
    if row.get("include_reasoning") is False:
        return _HIDDEN.format("include_reasoning is false")
    generated = optional_count(row, "completion_tokens") or 0
    is_short = generated > (1 + _RETOKENISING_SLACK) * len(tokens) + 2
    # A run of one token, which is a sign of corruption, may become a few longer tokens.
    if is_short and not final_loop(list(map(ord, row["text"]))):
        return _HIDDEN.format(
            f"the engine counted {generated} tokens, and its text has {len(tokens)}"
        )
    return None


def _read_logprobs(given: object, tokens: list[int]) -> list[float] | None:
    # An integer is the request's parameter of the same name, which is only a count.
    if given is None or isinstance(given, int):
        return None
    if isinstance(given, list) and tokens and not given:
        return None
    if not isinstance(given, list) or len(given) != len(tokens):
        raise InputError(f"logprobs must be a list with an entry for each of {len(tokens)} tokens")
    return [_read_logprob(entry, token) for entry, token in zip(given, tokens, strict=True)]


def _read_logprob(entry: Any, token: int) -> float:
    """Read a number, a null, or a map from token ids as in vLLM's Python interface."""
    if isinstance(entry, Mapping):
        entry = entry.get(token, entry.get(str(token), entry))
    if isinstance(entry, Mapping):
        entry = entry.get("logprob", entry)
    if entry is None:
        return math.nan
    overflows = isinstance(entry, Integral) and abs(int(entry)) > sys.float_info.max
    if isinstance(entry, bool) or not isinstance(entry, Real) or overflows:
        raise InputError(f"a log-probability must be a number or null, not {entry!r:.60}")
    # NaN means "not given" in an Output, so an engine's own NaN becomes another impossible value.
    return math.inf if math.isnan(entry) else float(entry)
