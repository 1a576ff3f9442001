"""Drafts from the checkpoint's own multi-token-prediction head."""

from typing import Any

from mtp_jax.drafters.interface import Draft, DraftContext, Drafter


class MtpDrafter(Drafter):
    """It reads the whole output matrix. The head's weights and paged cache are the engine's."""

    def draft(self, params: Any, state: Any, context: DraftContext) -> Draft:
        hidden = context.head(context.token, context.hidden)
        return Draft(context.logits(hidden), hidden)
