"""A request and its sequences on the host: what they have emitted, and whether they are done."""

import hashlib
import math
import secrets
import time
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import UInt

from mtp_jax.constraints.constraint import Constraint
from mtp_jax.constraints.rules import Rules
from mtp_jax.constraints.vocabulary import Vocabulary
from mtp_jax.engine.outputs import CompletionOutput, Logprob, RequestOutput, Step
from mtp_jax.engine.programs.decoded import Decoded
from mtp_jax.engine.scheduler.sequence import Sequence
from mtp_jax.errors import InputError
from mtp_jax.ops.logprobs import Scores
from mtp_jax.sampling.masks import mask_of
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.text.frontend import Prompt
from mtp_jax.text.stream import TextStream

_BANS = "logit_bias, min_tokens, bad_words and allowed_token_ids"


def sample_seed(seed: int, index: int) -> int:
    """The seed of sample `index`. Users store seeds, so this must never change."""
    data = (seed % 2**64).to_bytes(8, "little") + index.to_bytes(8, "little")
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little") >> 1 if index else seed


class Request:
    """One prompt and its `n` sequences. It is checked in full here, and never refused later."""

    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        vocabulary: Vocabulary,
        max_model_len: int,
    ) -> None:
        if not isinstance(params, SamplingParams):
            raise InputError(f"sampling parameters must be a SamplingParams, not {params!r:.60}")
        self.id = request_id
        self.frontend = frontend = vocabulary.frontend
        self.params = params = replace(params)  # A checked copy: the caller may change theirs.
        self.text, self.prompt = frontend.read_prompt(prompt, max_model_len)
        self.cache_salt = frontend.read_salt(prompt)
        if len(self.prompt) == max_model_len:
            raise InputError(
                f"the prompt fills max_model_len={max_model_len}, leaving no room to answer"
            )
        if params.routed_experts_prompt_start > len(self.prompt):
            raise InputError(
                f"routed_experts_prompt_start is beyond the prompt's {len(self.prompt)} tokens"
            )
        self.max_tokens = min(params.max_tokens or max_model_len, max_model_len - len(self.prompt))
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            top = max(getattr(params, name) or [0])
            if top >= frontend.vocab_size:
                raise InputError(
                    f"{name} has the id {top}, outside the vocabulary of {frontend.vocab_size}"
                )
        self.end_tokens = frontend.end_tokens.union(params.stop_token_ids or ())
        self.rules = Rules.of(params, self.prompt, vocabulary)
        self.is_constrained = self.rules.depend_on_output
        banned = self.banned_tokens(0)
        allowed = params.allowed_token_ids or range(frontend.vocab_size)
        if banned.issuperset(allowed):
            raise InputError(f"{_BANS} leave no token to choose")
        if params.stop:
            frontend.need_tokenizer("a stop string")
        self.stop_tokens = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            self.stop_tokens |= frontend.end_tokens
        # Whether more of a step's result matters to it than the tokens themselves.
        self.reads_details = params.logprobs is not None or params.trace

        seed = secrets.randbits(63) if params.seed is None else params.seed
        self.sequences = [
            RequestSequence(self, index, sample_seed(seed, index)) for index in range(params.n)
        ]
        self.unfinished = params.n  # Counted, since `n` may be thousands.
        self._prompt_copy = list(self.prompt)  # For the outputs, which the caller may change.
        self._arrived = 0.0
        self._queued: float | None = None
        self._has_sent_delta = False

    def banned_tokens(self, position: int) -> set[int]:
        """What the bias, bad words of one token and `min_tokens` ban at a place in the output."""
        biases = self.params.logit_bias or {}
        banned = {token for token, bias in biases.items() if bias == -math.inf}
        ends = self.end_tokens if position < self.params.min_tokens else ()
        return banned.union(self.rules.bad_tokens, ends)

    def mark_finished(self) -> None:
        """Note that one of its sequences has finished."""
        self.unfinished -= 1

    def mark_queued(self) -> None:
        self._arrived = time.monotonic()

    def mark_scheduled(self) -> None:
        """Note that one of its sequences has a slot. The first ends its time in the queue."""
        if self._queued is None:
            self._queued = time.monotonic() - self._arrived

    def logprobs(self, scores: Scores, at: Any, top: int) -> dict[int, Logprob]:
        """The token at index `at` of `scores`, and those of the `top` best that are possible."""
        best = zip(
            scores.top_tokens[at][:top].tolist(),
            scores.top_logprobs[at][:top].tolist(),
            strict=True,
        )
        entries = {int(scores.token[at]): (float(scores.logprob[at]), int(scores.rank[at]))}
        entries |= {
            token: (value, rank) for rank, (token, value) in enumerate(best, 1) if value > -math.inf
        }
        tokenizer = self.frontend.tokenizer
        return {
            token: Logprob(value, rank, tokenizer.token_texts[token] if tokenizer else None)
            for token, (value, rank) in entries.items()
        }

    def output(self) -> RequestOutput:
        """Everything that it has produced."""
        return self._result([seq.output() for seq in self.sequences], with_prompt_logprobs=True)

    def delta(self) -> RequestOutput | None:
        """What it has produced since the previous delta, in the samples that have changed.

        The first delta holds the prompt's log-probabilities. The first sample computes those, and
        others may resume from the prefix cache and get ahead of it. Until then there is no delta.
        """
        first = self.sequences[0]
        if first.scores_prompt and not (first.token_ids or first.finish_reason):
            return None
        outputs = [seq.delta() for seq in self.sequences if seq.has_changed]
        result = self._result(outputs, with_prompt_logprobs=not self._has_sent_delta)
        self._has_sent_delta = True
        return result

    def _result(self, outputs: list[CompletionOutput], with_prompt_logprobs: bool) -> RequestOutput:
        first = self.sequences[0]
        is_scored = first.scores_prompt and with_prompt_logprobs
        return RequestOutput(
            request_id=self.id,
            prompt=self.text,
            prompt_token_ids=self._prompt_copy,
            prompt_logprobs=list(first.prompt_logprobs) if is_scored else None,
            outputs=outputs,
            finished=not self.unfinished,
            num_cached_tokens=first.num_cached_tokens,
            queued_seconds=self._queued,
        )


class RequestSequence(Sequence):
    """One of a request's `n` samples: the scheduler's sequence, with its text and its scores.

    It takes tokens one at a time wherever one of them might end it, so where a step ends can never
    decide where the text does.
    """

    def __init__(self, request: Request, index: int, seed: int) -> None:
        self.scores_prompt = index == 0 and request.params.prompt_logprobs is not None
        super().__init__(request.prompt, request.cache_salt, may_use_cache=not self.scores_prompt)
        self.request = request
        self.index = index
        self.seed = seed
        self.prompt_logprobs: list[dict[int, Logprob] | None] = [None]
        self.routed_experts: UInt[np.ndarray, "tokens layers R"] | None = None  # Once it has ended.
        self.finish_reason: str | None = None
        self._stop_reason: int | str | None = None
        self._error: str | None = None
        self._logprobs: list[dict[int, Logprob]] = []
        self._cumulative_logprob = 0.0
        self._constraint: Constraint | None = None
        self._steps: list[Step] = []
        self._output: CompletionOutput | None = None
        self.has_changed = False  # Since its last delta.
        self._sent = 0, 0, 0  # How many tokens, pieces of text and steps its deltas have held.
        params = request.params
        tokenizer = request.frontend.tokenizer
        # Up to this length, only a stop token can end it, and nothing but tokens is recorded.
        self._plain_until = 0 if request.reads_details or params.stop else request.max_tokens
        self._num_streamed = 0
        self._stream: TextStream | None = None
        if tokenizer:
            self._stream = TextStream(
                tokenizer,
                params.stop or (),
                keep_stop=params.include_stop_str_in_output,
                skip_special=params.skip_special_tokens,
            )

    @property
    def constraint(self) -> Constraint | None:
        """It is made at first use, so that the samples that wait for a slot hold no matcher."""
        if self._constraint is None and self.request.is_constrained:
            self._constraint = Constraint(self.request.rules)
        return self._constraint

    def _text_so_far(self) -> TextStream | None:
        """Plain tokens become text only once that is wanted, since many at a time cost less."""
        if self._stream and self._num_streamed < len(self.token_ids):
            self._stream.extend(self.token_ids[self._num_streamed :])
            self._num_streamed = len(self.token_ids)
        return self._stream

    def append_prompt_logprobs(self, scores: Scores, count: int) -> None:
        """Record the scores of the prompt's next `count` tokens."""
        top = self.request.params.prompt_logprobs or 0
        for row in range(count):
            if not scores.finite[row]:
                self._fail_at(len(self.prompt_logprobs))
                return
            self.prompt_logprobs.append(self.request.logprobs(scores, row, top))

    def append_step(self, tokens: list[int], details: Decoded | None, row: int) -> int:
        """Take a decode step's tokens, up to one that ends the sequence. Return how many.

        `details` is the step's whole result. It may be left out if all logits were finite and the
        request does not have `reads_details`.
        """
        request = self.request
        position = len(self.token_ids)
        if (
            position + len(tokens) < self._plain_until
            and request.stop_tokens.isdisjoint(tokens)
            and (details is None or details.scores.finite[row].all())
        ):
            self._mark_changed()
            self.token_ids += tokens
            return len(tokens)

        scores = details.scores if details else None
        for column, token in enumerate(tokens):
            if self.finish_reason is None:
                finite = scores is None or bool(scores.finite[row, column])
                self.append_token(token, finite, scores, (row, column))
        emitted = len(self.token_ids) - position
        if details and request.params.trace:
            drafts = details.drafts[row].tolist()
            self._steps.append(Step(position, drafts, min(len(tokens) - 1, emitted)))
        return emitted

    def append_token(self, token: int, finite: bool, scores: Scores | None, at: Any) -> None:
        """Take one token. If its log-probabilities are wanted, they are at `at` in `scores`."""
        request = self.request
        params = self.request.params
        if not finite:
            if dead_end := self._dead_end():
                self._stop_reason = "constraint"
                self.finish("error", f"after {len(self.token_ids)} tokens, {dead_end}")
            else:
                self._fail_at(len(self.prompt) + len(self.token_ids))
            return
        self._mark_changed()
        stream = self._text_so_far()
        self.token_ids.append(token)
        self._num_streamed += 1
        if scores and params.logprobs is not None:
            self._logprobs.append(request.logprobs(scores, at, params.logprobs))
            self._cumulative_logprob += self._logprobs[-1][token].logprob

        ended = token in request.frontend.end_tokens and not params.ignore_eos
        stopped = token in request.stop_tokens
        if stream and (not stopped or params.include_stop_str_in_output):
            stream.add(token, may_stop=len(self.token_ids) > params.min_tokens)
        if stopped or (stream and stream.stop):
            self._stop_reason = None if ended else token
            self.finish("stop")
        elif len(self.token_ids) == request.max_tokens:
            self.finish("length")

    def _dead_end(self) -> str | None:
        """Why no token can come next, if the request's own parameters are the cause."""
        if not (constraint := self.constraint):
            return None
        vocab = self.request.frontend.vocab_size
        constraint.follow(self.token_ids)
        left = constraint.allowed()
        if constraint.failure:
            return f"the grammar cannot go on: {constraint.failure}"
        left = left & ~mask_of(self.request.banned_tokens(len(self.token_ids)), vocab)
        if allowed := self.request.params.allowed_token_ids:
            left &= mask_of(allowed, vocab)
        return None if left.any() else f"every token that could come next is banned; see {_BANS}"

    def _fail_at(self, position: int) -> None:
        self.finish("error", f"the logits for position {position} are NaN or infinite")

    def finish(self, reason: str, error: str | None = None) -> None:
        self.finish_reason = reason
        self._error = error
        self._constraint = None
        self._mark_changed()
        self.request.mark_finished()
        if stream := self._text_so_far():
            stream.close()
            if stream.stop and reason in ("stop", "length"):
                self.finish_reason = "stop"
                self._stop_reason = stream.stop

    def _mark_changed(self) -> None:
        self._output = None
        self.has_changed = True

    def output(self) -> CompletionOutput:
        """Everything that it has produced."""
        if self._output is None:
            stream = self._text_so_far()
            self._output = self._completion(stream.text if stream else "", 0, 0)
        return self._output

    def delta(self) -> CompletionOutput:
        """What it has produced since the previous delta."""
        stream = self._text_so_far()
        pieces = stream.pieces if stream else []
        first_token, first_piece, first_step = self._sent
        self._sent = len(self.token_ids), len(pieces), len(self._steps)
        self.has_changed = False
        return self._completion("".join(pieces[first_piece:]), first_token, first_step)

    def _completion(self, text: str, first_token: int, first_step: int) -> CompletionOutput:
        params = self.request.params
        return CompletionOutput(
            index=self.index,
            text=text,
            token_ids=self.token_ids[first_token:],
            seed=self.seed,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            error=self._error,
            logprobs=None if params.logprobs is None else self._logprobs[first_token:],
            cumulative_logprob=None if params.logprobs is None else self._cumulative_logprob,
            steps=self._steps[first_step:] if params.trace else None,
            routed_experts=self.routed_experts,
        )
