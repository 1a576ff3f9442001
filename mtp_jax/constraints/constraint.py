"""The masks of one sequence."""

from typing import TYPE_CHECKING

from mtp_jax.constraints.grammars import failure_of
from mtp_jax.constraints.reasoning import Phase, Progress
from mtp_jax.constraints.rules import Rules
from mtp_jax.sampling.masks import Mask, mask_of

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Constraint:
    """Stands after the output so far, and may look ahead along some drafts.

    Only `allowed` decides what is legal. llguidance's own validation also passes other spellings
    of a fixed text, so trusting it with drafts would let them change the output.
    """

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._vocabulary = rules.vocabulary
        self._matcher = self._new_matcher()
        self._tokens: list[int] = []  # The output, and then the drafts.
        self._settled = 0  # How many of them are output.
        self._progress = [Progress(rules.first_phase)]  # Before each token, and after the last.
        self._masks: dict[int, Mask] = {}  # By position, from `_settled` on.

    @property
    def progress(self) -> Progress:
        return self._progress[-1]

    @property
    def failure(self) -> str | None:
        """Why the grammar cannot go on, if it has met one of llguidance's limits."""
        return failure_of(self._matcher) if self._matcher and self._matcher.is_error() else None

    def follow(self, output: list[int]) -> None:
        """Move to the end of the output, which has grown. Drafts that it agrees with are kept."""
        agreed = self._settled
        shared = min(len(output), len(self._tokens))
        while agreed < shared and output[agreed] == self._tokens[agreed]:
            agreed += 1
        self._rewind(agreed)
        for token in output[agreed:]:
            self.push(token)
        self._settled = len(output)
        kept = self._masks.get(self._settled)
        self._masks = {} if kept is None else {self._settled: kept}

    def push(self, token: int) -> None:
        """Advance past a token that `allowed` holds, and that does not end the output."""
        progress = self.progress
        is_answer = progress.phase is Phase.ANSWER
        if self._matcher and is_answer:
            self._matcher.consume_token(token)
        after = progress.after(b"" if is_answer else self._vocabulary.token_bytes[token])
        is_spent = self._forced_tokens() is not None
        if is_spent and self._vocabulary.continuing(progress.partial_character):
            after = after._replace(tokens=progress.tokens)  # It only ends that character.
        self._progress.append(after)
        self._tokens.append(token)

    def allowed(self) -> Mask:
        """The tokens that may come next."""
        position = len(self._tokens)
        if position not in self._masks:
            mask = self._phase_mask()
            if banned := self._bad_endings():
                mask = mask & ~mask_of(banned, self._vocabulary.size)
            self._masks[position] = mask
        return self._masks[position]

    def _forced_tokens(self) -> int | None:
        """How many tokens of `</think>` have been forced, if the reasoning has used its budget."""
        progress = self.progress
        budget = self._rules.budget
        if progress.phase is not Phase.REASONING or budget is None or progress.tokens < budget:
            return None
        return progress.tokens - budget

    def _phase_mask(self) -> Mask:
        vocabulary = self._vocabulary
        progress = self.progress
        if (forced := self._forced_tokens()) is not None:
            endings = vocabulary.continuing(progress.partial_character)
            return mask_of(endings or [vocabulary.closing_tokens[forced]], vocabulary.size)
        if self._matcher is None:
            return vocabulary.everything
        if progress.phase is Phase.REASONING:
            return vocabulary.reasoning_masks[len(progress.partial_tag)]
        mask = vocabulary.mask(self._matcher)
        if self._matcher.is_error():
            # An error is permanent, and earlier drafts may have used up the limit that was met.
            self._matcher = self._new_matcher()
            if self._matcher:
                self._matcher.consume_tokens(self._tokens[len(self._tokens) - progress.tokens :])
                mask = vocabulary.mask(self._matcher)
        return mask

    def _bad_endings(self) -> list[int]:
        banned: list[int] = []
        for length, endings in self._rules.bad_endings.items():
            banned += endings.get(tuple(self._tokens[-length:]), ())
        return banned

    def _rewind(self, position: int) -> None:
        undone = sum(progress.phase is Phase.ANSWER for progress in self._progress[position:-1])
        if self._matcher and undone:
            self._matcher.rollback(undone)
        for dropped in range(position + 1, len(self._tokens) + 1):
            self._masks.pop(dropped, None)
        del self._tokens[position:]
        del self._progress[position + 1 :]

    def _new_matcher(self) -> "LLMatcher | None":
        return self._rules.matcher and self._rules.matcher.deep_copy()
