"""Prepares a decode step in which some sequence has a constraint.

The mask at each position of a window follows from the drafts before it, and only the host can
compute it. So such a step drafts first, in a program of its own. The host then writes the masks,
and runs the usual decode program with those drafts as its script.
"""

from collections.abc import Collection, Mapping, Sequence

from mtp_jax.constraints.constraint import Constraint
from mtp_jax.engine.request import RequestSequence
from mtp_jax.engine.runner import Runner
from mtp_jax.sampling.masks import Mask, holds, only_token


class Window:
    """One sequence's drafts, as far as they are legal, and the mask before each and after all."""

    def __init__(self, constraint: Constraint, output: list[int], ends: Collection[int]) -> None:
        constraint.follow(output)
        self.drafts: list[int] = []
        self.masks: list[Mask] = [constraint.allowed()]
        self._constraint = constraint
        self._ends = ends

    def extend(self, guesses: Sequence[int | None], *, may_force: bool) -> None:
        """Walk on until a draft cannot be accepted. No position after that one needs a mask.

        Where only one token is allowed, and `may_force`, it takes the guess's place.
        """
        for guess in guesses[len(self.drafts) :]:
            if len(self.masks) == len(self.drafts):  # The last draft ends the output.
                return
            mask = self.masks[-1]
            forced = only_token(mask) if may_force else None
            token = guess if forced is None else forced
            if token is None or not holds(mask, token):
                return
            self.drafts.append(token)
            if token not in self._ends:
                self._constraint.push(token)
                self.masks.append(self._constraint.allowed())


def draft_and_mask(
    runner: Runner, seqs: Sequence[RequestSequence], k: int, scripts: Mapping[int, Sequence[int]]
) -> dict[int, Sequence[int]]:
    """Write the masks of the next decode, and return the drafts that it must use, by row.

    A row with a script keeps it, legal or not. A row that is left out has yet to be drafted.
    """
    windows = {
        row: Window(seq.constraint, seq.token_ids, seq.request.stop_tokens)
        for row, seq in enumerate(seqs)
        if seq.constraint
    }
    guesses = dict(scripts)
    written = dict.fromkeys(windows, 0)
    if k and not scripts:
        # The masks are known up to the first free choice, and they steer the drafter that far.
        for window in windows.values():
            window.extend([None] * k, may_force=True)
    all_forced = sum(len(window.drafts) == k for window in windows.values()) == len(seqs)
    if k and not scripts and not all_forced:
        written = {row: len(window.masks) for row, window in windows.items()}
        everything = seqs[0].request.rules.vocabulary.everything
        runner.put_masks(
            [
                (seqs[row].slot, position, mask)
                for row, window in windows.items()
                for position, mask in enumerate(window.masks + [everything] * (k - written[row]))
            ]
        )
        drafts = runner.draft(seqs, k)
        guesses = {} if drafts is None else dict(enumerate(drafts[: len(seqs)].tolist()))

    masks = []
    for row, window in windows.items():
        guess = guesses.get(row, [0] * k)
        window.extend(guess, may_force=not scripts)
        guesses[row] = [*window.drafts, *guess[len(window.drafts) :]]
        new_masks = enumerate(window.masks[written[row] :], written[row])
        masks += [(seqs[row].slot, position, mask) for position, mask in new_masks]
    runner.put_masks(masks)
    return guesses
