"""What a drafter is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax import Array
from jaxtyping import Float, Float32, Int, Int32


@dataclass(frozen=True)
class Observed:
    """Tokens that a prefill read or a step accepted. Entries past a row's `count` are zero."""

    tokens: Int32[Array, "B W"]
    hidden: Float32[Array, "B W H"]  # The target model's hidden states, after its final norm.
    start: Int32[Array, " B"]  # The position of each row's first token.
    count: Int32[Array, " B"]
    # For a block drafter, the residual stream after each of its `target_layer_ids`.
    layers: Float32[Array, "B W read H"] | None = None


@dataclass(frozen=True)
class DraftContext:
    """What a drafter may use to guess the token that follows `token`.

    At depth 0, `token` is the last one emitted, which has not been observed yet, and `hidden` is
    the target model's hidden state at the position before it. At later depths both come from the
    previous draft.
    """

    token: Int32[Array, " B"]
    hidden: Float32[Array, "B H"]
    position: Int32[Array, " B"]  # The position of `token`.
    depth: Int32[Array, ""]
    embed: Callable[[Int32[Array, " B"]], Float32[Array, "B H"]]
    logits: Callable[[Float32[Array, "B H"]], Float32[Array, "B vocab"]]
    # Runs the MTP head on a token and a hidden state. It writes to the head's KV cache, so it
    # cannot be called inside a `jit`, a `cond` or a loop of the drafter's own.
    head: Callable[[Int32[Array, " B"], Float32[Array, "B H"]], Float32[Array, "B H"]]
    # `first_logits(hidden, count, whole=None)` is cheaper than `logits`. It computes the logits of
    # the first `count` ids and gives -inf for the rest, except in the rows that `whole` flags.
    first_logits: Callable[..., Float32[Array, "B vocab"]]
    # `logits_of(hidden, ids)` computes the logits of just those ids.
    logits_of: Callable[[Float32[Array, "B H"], Int32[Array, "B n"]], Float32[Array, "B n"]]


@dataclass(frozen=True)
class Draft:
    """A drafter's answer for one depth.

    `guess` is token ids, or logits. The engine samples from logits with the same parameters and
    noise as it will use for the target model. `hidden` and `state`, if given, go to the next depth,
    and are dropped at the end of the step.
    """

    guess: Int[Array, " B"] | Float[Array, "B vocab"]
    hidden: Float[Array, "B H"] | None = None
    state: Any = None


class Drafter(ABC):
    """Guesses the next tokens. It runs inside the jitted step, so its methods must be pure.

    A draft is accepted only if the target model samples the same token, so no drafter can change an
    output. Every array has a row for each sequence in the step, and some rows may be padding.

    The same tokens reach `observe` in different portions: a step's at a time while they are
    generated, but in blocks of 64 when they are read as a prompt or recomputed after a preemption,
    and the prefix cache stores the state that either way led to. The drafts are the same in all of
    these cases if observing two runs of tokens in turn gives exactly the state that observing them
    at once does, whatever the width W. A window of the latest tokens and integer counts do that. A
    decay for each call does not, and nor does a sum of floats over W.
    """

    params: Any = None
    """A pytree of arrays. It is put on the devices once, and passed to the methods."""

    def initial_state(self, vocab_size: int, hidden_size: int) -> Any:
        """One sequence's state, a pytree of arrays. The methods get it with a leading row axis."""
        return None

    def observe(self, params: Any, state: Any, seen: Observed) -> Any:
        """Return the state after a block of a prefill, or after tokens that a step accepted."""
        return state

    @abstractmethod
    def draft(self, params: Any, state: Any, context: DraftContext) -> Draft:
        """Guess one token. It is called once for each of a step's k depths."""
