"""What a drafter is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax import Array
from jaxtyping import Float, Float32, Int, Int32


@dataclass(frozen=True)
class Observed:
    """Tokens that the model has read for good. Past a row's `count`, all is zero."""

    tokens: Int32[Array, "B W"]
    hidden: Float32[Array, "B W H"]  # The backbone's output at each token, after its final norm.
    start: Int32[Array, " B"]  # The position of each row's first.
    count: Int32[Array, " B"]


@dataclass(frozen=True)
class DraftContext:
    """What is known when the token after `token` is to be guessed.

    At depth 0, `token` is the last one emitted, which has yet to be observed, and `hidden` is the
    backbone's output before it. At later depths they come from the draft before.
    """

    token: Int32[Array, " B"]
    hidden: Float32[Array, "B H"]
    position: Int32[Array, " B"]  # Of `token`.
    depth: Int32[Array, ""]
    embed: Callable[[Int32[Array, " B"]], Float32[Array, "B H"]]
    logits: Callable[[Float32[Array, "B H"]], Float32[Array, "B vocab"]]
    # The MTP head, from a token and a hidden state. It writes to its cache, so it cannot be called
    # inside a `jit`, a `cond` or a loop of the drafter's own.
    head: Callable[[Int32[Array, " B"], Float32[Array, "B H"]], Float32[Array, "B H"]]
    # Cheaper than `logits`: those of the first so many ids, with -inf for the rest; or of some ids.
    # A third argument of `first_logits`, a flag for each row, names rows that get all their logits.
    first_logits: Callable[..., Float32[Array, "B vocab"]]
    logits_of: Callable[[Float32[Array, "B H"], Int32[Array, "B n"]], Float32[Array, "B n"]]


@dataclass(frozen=True)
class Draft:
    """`guess` is token ids, or logits that the engine draws from as it will from the model's.

    `hidden` and `state`, if given, go to the next depth, and are dropped at the end of the step.
    """

    guess: Int[Array, " B"] | Float[Array, "B vocab"]
    hidden: Float[Array, "B H"] | None = None
    state: Any = None


class Drafter(ABC):
    """Guesses tokens inside the jitted step, so its methods are traced, and must be pure.

    A draft is kept only if the model draws the same token, so no drafter can change an output.
    Every array has a row for each request in the step, and some rows may be padding.
    """

    params: Any = None
    """A pytree of arrays. It is put on the devices once, and passed to the methods."""

    def initial_state(self, vocab_size: int, hidden_size: int) -> Any:
        """One request's state, as a pytree of arrays. The methods get it with rows in front."""
        return None

    def observe(self, params: Any, state: Any, seen: Observed) -> Any:
        """The state after more of the prompt, or after the tokens that a step accepted."""
        return state

    @abstractmethod
    def draft(self, params: Any, state: Any, context: DraftContext) -> Draft:
        """Guess one token. It is called for each depth of a step."""
