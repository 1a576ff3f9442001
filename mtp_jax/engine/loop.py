"""The step loop: ask the scheduler for a plan, dispatch it, and give the results to requests.

The loop runs ahead: it dispatches a step before it reads the one before. That works because a
sequence's last token and length are on the device, so the host need only say which sequences go on.
One that turns out to have finished has run a step for nothing, in a slot and pages that were still
its own. Whatever takes them over is queued behind that step. For the same reason, one that has
been preempted keeps the tokens of its step in flight.
"""

import time
from collections.abc import Callable, Iterator
from collections.abc import Sequence as GenericSequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jaxtyping import Float32

from mtp_jax.drafters.auto import AUTO, Chooser, Drafts, usual
from mtp_jax.engine.constrained_step import draft_and_mask
from mtp_jax.engine.outputs import Stats
from mtp_jax.engine.programs.decoded import ACCEPTED, FINITE, TOKEN, Decoded
from mtp_jax.engine.request import Request, RequestSequence
from mtp_jax.engine.runner import Runner
from mtp_jax.engine.scheduler.plan import Plan, Restore, Start, Transfer
from mtp_jax.engine.scheduler.scheduler import Scheduler
from mtp_jax.errors import InputError
from mtp_jax.limits import BLOCK
from mtp_jax.sampling.logits import Sampler
from mtp_jax.text.frontend import Frontend

Script = Callable[[RequestSequence], GenericSequence[int]]
"""Gives a sequence's next drafts in place of the drafter, for benchmarks and tests."""
_IS_CONSTRAINED = attrgetter("request.is_constrained")
_READS_DETAILS = attrgetter("request.reads_details")


@dataclass
class PendingStep:
    """A step that has been dispatched, and whose result the host has not read yet."""

    plan: Plan[RequestSequence]
    results: Any  # Device arrays, which may not be ready.
    k: int = 0
    auto_size: int = 0  # The padded batch size, if `auto` chose k for it.
    dispatch_seconds: float = 0  # How long the host took to dispatch it, compilation included.
    dispatched_at: float = field(default_factory=time.perf_counter)

    @property
    def unfinished(self) -> list[RequestSequence]:
        """Its sequences that have not finished since it was planned."""
        planned = self.plan.decoding or dict.fromkeys(seq for seq, _ in self.plan.blocks)
        return [seq for seq in planned if seq.finish_reason is None]

    @property
    def holds_up_the_next(self) -> bool:
        """The next step waits for this one's tokens if its masks follow from them.

        It also waits if they may reach `max_tokens`, so that no window starts beyond that.
        """
        window = self.k + 1
        for seq in self.plan.decoding or self.unfinished:
            request = seq.request
            waits = request.is_constrained or len(seq.token_ids) + window >= request.max_tokens
            if waits and seq.finish_reason is None and not seq.in_prefill:
                return True
        return False


class StepLoop:
    def __init__(
        self, runner: Runner, frontend: Frontend, k: Drafts, processed_logprobs: bool
    ) -> None:
        self.runner = runner
        self.frontend = frontend
        self._drafting = runner.capacity.footprint.drafting
        self.k = k  # Drafts per step. It may change between any two steps.
        self.script: Script | None = None
        self.runs_ahead = True
        self.chooser = Chooser(self._drafting.choices(AUTO))
        self.scheduler = self._new_scheduler()
        self.requests: dict[str, Request] = {}  # Those whose last output has yet to be returned.
        self._processed_logprobs = processed_logprobs
        self._records_routes = runner.capacity.footprint.config.records_routes
        self._interrupted: list[Request] = []
        self._pending: PendingStep | None = None
        self._last_read_at = 0.0
        self._counts = Stats(accepted_by_position=[0] * max(self.choices))

    @property
    def choices(self) -> tuple[int, ...]:
        """The numbers of drafts that a step may have."""
        return self._drafting.choices(self.k)

    @contextmanager
    def overriding(
        self, k: Drafts | None, script: Script | None, run_ahead: bool | None
    ) -> Iterator[None]:
        """Change those settings that are not None, and put all of them back afterwards."""
        before = self.k, self.script, self.runs_ahead
        self.k = self.k if k is None else k
        self.script = script or self.script
        self.runs_ahead = self.runs_ahead if run_ahead is None else run_ahead
        try:
            yield
        finally:
            self.k, self.script, self.runs_ahead = before

    def add(self, request: Request) -> None:
        if request.id in self.requests:
            raise InputError(f"request {request.id!r} is already running")
        self.requests[request.id] = request
        request.mark_queued()
        for seq in request.sequences:
            self.scheduler.add(seq)

    def abort(self, request_id: str) -> Request | None:
        request = self.requests.pop(request_id, None)
        for seq in request.sequences if request else ():
            if seq.finish_reason is None:
                self._remove(seq)
                seq.finish("abort")
        return request

    def step(self) -> list[Request]:
        """Finish one prefill or decode, and return the requests that gained a token or ended."""
        try:
            advanced = self._interrupted or self._advance()
        except BaseException as error:
            self._recover(error)
            raise
        self._interrupted = []
        advanced = [request for request in advanced if self.requests.get(request.id) is request]
        for request in advanced:
            if not request.unfinished:
                del self.requests[request.id]
        return advanced

    def clear(self) -> None:
        """Drop every request, and the device's state with them."""
        self.runner.reset()
        self.scheduler = self._new_scheduler()
        self.requests = {}
        self._interrupted = []
        self._pending = None

    def stats(self) -> Stats:
        return replace(
            self._counts,
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            free_slots=len(self.scheduler.free_slots),
            pages=self.runner.capacity.pages,
            free_pages=self.scheduler.pool.available,
            snapshots=self.runner.capacity.snapshots,
            accepted_by_position=list(self._counts.accepted_by_position),
        )

    def _advance(self) -> list[Request]:
        step = self._pending if self._pending and self._pending.unfinished else self._dispatch()
        self._pending = None
        if step is None:
            return []
        # A sequence that this step ends must still have its pages, if its routes are to be read.
        may_lose_routes = self._records_routes and self.scheduler.may_preempt
        if self.runs_ahead and not (may_lose_routes or step.holds_up_the_next):
            self._pending = self._dispatch()
        seqs = self._process_prefill(step) if step.plan.blocks else self._process_decode(step)
        for seq in seqs:
            if seq.finish_reason is not None:
                self._remove(seq)
        return list(dict.fromkeys([seq.request for seq in seqs]))

    def _remove(self, seq: RequestSequence) -> None:
        failed = seq.finish_reason == "error"
        if self._records_routes and seq.token_ids and not (failed or seq.in_prefill):
            start = seq.request.params.routed_experts_prompt_start
            seq.routed_experts = self.runner.routes(seq, start)
        self.scheduler.remove(seq, failed)

    def _dispatch(self) -> PendingStep | None:
        """Start the next step on the device. None if there is nothing to run."""
        plan = self.scheduler.schedule(window=max(self.choices) + 1)
        self._counts.preemptions += plan.preemptions
        for transfer in plan.transfers:
            self._transfer(transfer)
        if plan.blocks:
            results = self.runner.prefill(plan.blocks, plan.snapshots)
            self.scheduler.prefill_dispatched(plan)
            return PendingStep(plan, results)
        return self._dispatch_decode(plan) if plan.decoding else None

    def _dispatch_decode(self, plan: Plan[RequestSequence]) -> PendingStep:
        k = usual(self.choices)
        size = self.runner.choose_decode_size(len(plan.decoding), k)
        auto_size = size if self.k == AUTO else 0
        if auto_size:
            allowed = [one for one in self.choices if self.runner.may_decode(size, one)]
            k = self.chooser.choose(size, allowed)
        began = time.perf_counter()
        scripts: dict[int, GenericSequence[int]] = {}
        if self.script:
            scripts = {row: self.script(seq)[:k] for row, seq in enumerate(plan.decoding)}
        has_constraint = any(map(_IS_CONSTRAINED, plan.decoding))
        if has_constraint:
            scripts = draft_and_mask(self.runner, plan.decoding, k, scripts)
        drafted = has_constraint and len(scripts) == len(plan.decoding)
        batch = self.runner.decode_batch(plan.decoding, k, scripts, size, drafted)
        results = self.runner.decode(batch)
        self.scheduler.decode_dispatched(plan, window=k + 1)
        # Drafting and masking are part of what this k costs, so `auto` must count them.
        started = began if has_constraint else time.perf_counter()
        return PendingStep(plan, results, k, auto_size, time.perf_counter() - began, started)

    def _transfer(self, transfer: Transfer[RequestSequence]) -> None:
        match transfer:
            case Start(seq, slot):
                seq.request.mark_scheduled()
                self.runner.start(slot, self._sampler(seq))
            case Restore(_, slot, snapshot):
                self.runner.restore(slot, snapshot)

    def _sampler(self, seq: RequestSequence) -> Sampler:
        sampler = Sampler.of(
            seq.request.params,
            seq.seed,
            seq.prompt,
            seq.request.end_tokens,
            self.frontend.vocab_size,
            self._processed_logprobs,
            seq.request.rules.bad_tokens,
        )
        if seq.constraint:  # For the first token, which prefill samples.
            seq.constraint.follow(seq.token_ids)
            banned = np.array(sampler.banned)
            banned[0] = ~seq.constraint.allowed()
            sampler = sampler.replace(banned=banned)
        if not seq.token_ids:
            return sampler
        # The prefill that resumes a sequence counts the last token of its output.
        counted = np.array(seq.token_ids[:-1], np.int32)
        counts = np.bincount(counted, minlength=self.frontend.vocab_size)
        return sampler.replace(counts=counts.astype(np.int32))

    def _seconds_for(self, step: PendingStep) -> float:
        """For a step that has just been read, the time since the device could start on it."""
        started = max(step.dispatched_at, self._last_read_at)
        self._last_read_at = time.perf_counter()
        return self._last_read_at - started

    def _process_prefill(self, step: PendingStep) -> list[RequestSequence]:
        first_tokens, hidden = step.results
        first_tokens = jax.device_get(first_tokens)
        self._last_read_at = time.perf_counter()
        # A sequence that has an output was only recomputed, and gains nothing from this step.
        seqs = [seq for seq in step.unfinished if not seq.token_ids]
        for row, (seq, start) in enumerate(step.plan.blocks):
            if seq.token_ids or seq.finish_reason is not None:
                continue
            # After a preemption, a block may come again that has been scored.
            if seq.scores_prompt and len(seq.prompt_logprobs) == start + 1:
                self._score_prompt(seq, start, np.asarray(hidden)[row])
            if start + BLOCK >= len(seq.prompt) and seq.finish_reason is None:
                token = int(first_tokens.token[row])
                seq.append_token(token, bool(first_tokens.finite[row]), first_tokens, row)
                self._counts.prompt_tokens += len(seq.prompt)
                self._counts.cached_tokens += seq.num_cached_tokens
                self._counts.generated_tokens += len(seq.token_ids)
        return [seq for seq in seqs if seq.token_ids or seq.finish_reason]

    def _score_prompt(
        self, seq: RequestSequence, start: int, hidden: Float32[np.ndarray, "L H"]
    ) -> None:
        following = seq.prompt[start + 1 : start + 1 + BLOCK]
        scores = self.runner.score_block(hidden, following)
        seq.append_prompt_logprobs(scores, len(following))

    def _process_decode(self, step: PendingStep) -> list[RequestSequence]:
        planned = step.plan.decoding
        words = np.asarray(step.results)
        seconds = self._seconds_for(step)
        columns = words[: len(planned), :, : ACCEPTED + 1].transpose(2, 0, 1)
        tokens, accepted = columns[TOKEN].tolist(), columns[ACCEPTED, :, 0].tolist()
        needs_details = any(map(_READS_DETAILS, planned)) or not columns[FINITE].all()
        details = Decoded.unpacked(words) if needs_details else None

        seqs = []
        accepted_counts = []
        emitted = 0
        for row, seq in enumerate(planned):
            if seq.finish_reason is None:
                emitted += seq.append_step(tokens[row][: accepted[row] + 1], details, row)
                seqs.append(seq)
                accepted_counts.append(accepted[row])
        self.scheduler.decode_finished(seqs, window=step.k + 1)
        self._count_step(step.k, emitted, accepted_counts)
        if step.auto_size:
            self.chooser.record(
                step.auto_size, step.k, accepted_counts, seconds, step.dispatch_seconds
            )
        return seqs

    def _count_step(self, k: int, emitted: int, accepted_counts: list[int]) -> None:
        counts = self._counts
        counts.generated_tokens += emitted
        counts.drafts += len(accepted_counts) if k else 0
        counts.draft_tokens += k * len(accepted_counts)
        by_position = counts.accepted_by_position
        by_position += [0] * (max(accepted_counts, default=0) - len(by_position))
        passed = len(accepted_counts)
        for position in range(len(by_position)):
            passed -= accepted_counts.count(position)
            by_position[position] += passed

    def _new_scheduler(self) -> Scheduler[RequestSequence]:
        capacity = self.runner.capacity
        sizes = capacity.slots, capacity.pages, capacity.snapshots, capacity.blocks_per_step
        return Scheduler(*sizes, recurrent=capacity.footprint.config.is_recurrent)

    def _recover(self, error: BaseException) -> None:
        """After an interrupted step the host and the device may disagree.

        So every sequence that had started ends with an error, and the others are queued again.
        """
        requests = self.requests
        self.clear()
        self.requests = requests
        for request in requests.values():
            for seq in request.sequences:
                if seq.finish_reason is not None:
                    continue
                if seq.started or seq.num_computed_tokens or seq.pages:
                    seq.finish("error", f"a step was interrupted by {error!r}")
                else:
                    self.scheduler.add(seq)
            if not request.unfinished:
                self._interrupted.append(request)
