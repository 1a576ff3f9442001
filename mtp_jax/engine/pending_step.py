"""A step that has been dispatched to the device, and whose result the host has not read yet.

The loop runs ahead: it dispatches a step before it reads the one before. That works because a
sequence's last token and length are on the device, so the host need only say which sequences go on.
One that turns out to have finished has run a step for nothing, in a slot and pages that were still
its own. Whatever takes them over is queued behind that step. For the same reason, one that has
been preempted keeps the tokens of its step in flight.
"""

import time
from dataclasses import dataclass, field
from typing import Any

from mtp_jax.engine.request import RequestSequence
from mtp_jax.engine.scheduler.plan import Plan


@dataclass
class PendingStep:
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
    def may_reach_max_tokens(self) -> bool:
        """If so the next step waits for it, so that no window starts beyond a request's end."""
        return any(
            not seq.in_prefill and len(seq.token_ids) + self.k + 1 >= seq.request.max_tokens
            for seq in self.unfinished
        )

    @property
    def has_constraint(self) -> bool:
        """If so the next step waits for it, since its masks follow from this one's tokens."""
        return any(seq.request.is_constrained and not seq.in_prefill for seq in self.unfinished)
