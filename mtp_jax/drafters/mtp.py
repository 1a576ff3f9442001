"""Drafts from the checkpoint's own multi-token-prediction head."""

from typing import Any

from mtp_jax.drafters.interface import Draft, DraftContext, Drafter


class MtpDrafter(Drafter):
    """Drafts from the whole vocabulary. The engine holds the MTP head's weights and KV cache."""

    def draft(self, params: Any, state: Any, context: DraftContext) -> Draft:
        hidden = context.head(context.token, context.hidden)
        return Draft(context.logits(hidden), hidden)
