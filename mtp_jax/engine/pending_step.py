"""Steps in flight. The device is given a step before the host reads the one before it.

A request's last token and length are on the device, so the host need know only which requests go
on. One that turns out to have ended has run a step for nothing, in a slot and pages that were still
its own: whatever takes them over is queued behind that step.
"""

import time
from dataclasses import dataclass, field
from typing import Any

from mtp_jax.engine.request import Sample
from mtp_jax.engine.scheduler.scheduler import Plan


@dataclass
class PendingStep:
    plan: Plan[Sample]
    results: Any  # On the device, and perhaps not there yet.
    k: int = 0
    size: int = 0  # The padded batch, if k was chosen for it.
    stall: float = 0  # Seconds that the host took to hand it over.
    began: float = field(default_factory=time.perf_counter)

    @property
    def samples(self) -> list[Sample]:
        """Those that have not ended since it was planned."""
        planned = self.plan.decoding or dict.fromkeys(sample for sample, _ in self.plan.blocks)
        return [sample for sample in planned if sample.finish_reason is None]

    @property
    def may_reach_a_limit(self) -> bool:
        """If so, the next step waits for it, and no window ever starts beyond a request's end."""
        return any(
            sample.length >= len(sample.prompt)
            and len(sample.token_ids) + self.k + 1 >= sample.request.max_tokens
            for sample in self.samples
        )
