"""A likely cause of a failure, as the diagnosis reports it."""

from dataclasses import dataclass
from typing import Literal

CONFIG_KEYS = "norm_topk_prob", "rope_theta", "partial_rotary_factor", "rms_norm_eps"

TITLES = {
    **{key: f"The engine misreads {key}" for key in CONFIG_KEYS},
    "norm_gain": "The engine's RMS norms scale by a wrong gain",
    "stale_state": "The recurrent state is stale or has been reset",
    "leftover_state": "A request starts from the recurrent state of an earlier one",
    "swapped_requests": "Two requests have swapped their recurrent states",
    "shifted_convolution": "The window of the DeltaNet's convolution is shifted",
    "rejected_drafts": "Rejected drafts are left in the recurrent state",
    "unverified_drafts": "Drafts are emitted without being verified",
    "bad_redraw": "The token that replaces a rejected draft is drawn wrongly",
    "faulty_sampler": "The engine does not draw its tokens as the requests ask",
    "faulty_router": "Tokens go to other experts than the router chooses",
    "wrong_logprobs": "The tokens are right, but other log-probabilities are reported",
    "nan_logits": "The logits were NaN",
    "template": "The engine saw another prompt, from another chat template or a system prompt",
    "sampling": "The engine sampled with other settings",
    "precision": "The engine computes in a coarser precision than was stated",
    "weights": "The engine may have run quantised weights or activations",
    "unknown": "The cause is unknown",
}
_OF_THE_SETUP = "template", "sampling", "precision", "weights", "unknown"


@dataclass(frozen=True)
class Cause:
    cause: str  # A key of `TITLES`.
    # "likely" if it has evidence that no rival explains, and "possible" if it has less than that.
    # None for the cause "unknown".
    confidence: Literal["likely", "possible"] | None
    evidence: str
    next_step: str
    explained: float = 0  # The share of the misfit that rescoring under it removed.
    is_reproduced: bool = False  # Whether that was most of it, or the fault left its own mark.

    @property
    def is_engines_fault(self) -> bool:
        is_shown = self.confidence == "likely" or self.is_reproduced
        return is_shown and self.cause not in _OF_THE_SETUP

    @property
    def is_replayed_fault(self) -> bool:
        """A fault that is known only by counting could also be the noise of quantised weights."""
        return self.is_engines_fault and self.is_reproduced

    @property
    def moves_every_token(self) -> bool:
        return self.cause in (*CONFIG_KEYS, "norm_gain")

    def __str__(self) -> str:
        confidence = f" ({self.confidence})" if self.confidence else ""
        return f"{TITLES[self.cause]}{confidence}. {self.evidence} {self.next_step}"
