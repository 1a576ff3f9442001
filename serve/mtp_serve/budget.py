"""Bounds the products of a request's parts, before any work is done that they multiply."""

from mtp_serve import limits, schema
from mtp_serve.errors import ApiError


class Budget:
    """What a request asks for. `weight` counts the entries that it will hold from the start."""

    def __init__(self, body: schema.Generation, prompts: int, top: int | None) -> None:
        """Each output token is reported with `top` others, unless that is None."""
        self._samples = prompts * body.n
        _require("prompts times n", self._samples, limits.MAX_SAMPLES, "n")
        sizes = {
            "logit_bias": len(body.logit_bias or ()),
            "allowed_token_ids": len(body.allowed_token_ids or ()),
            "bad_words": sum(map(len, body.bad_words or ())),
        }
        self.weight = prompts * sum(sizes.values())
        largest = max(sizes, key=sizes.__getitem__)
        product = f"prompts times the entries of {', '.join(sizes)}"
        _require(product, self.weight, limits.MAX_PARAMETER_ENTRIES, largest)

        echo = isinstance(body, schema.Completion) and body.echo
        self._per_output_token = 0 if top is None else 1 + top
        listed = 0 if body.prompt_logprobs is None else 1 + body.prompt_logprobs
        self._per_prompt_token = listed + echo * self._per_output_token
        # A whole chat gives its prompt once. Any other answer repeats it in each choice.
        is_once = isinstance(body, schema.Chat) and not body.stream
        is_repeated = (echo or listed or body.return_token_ids) and not is_once
        self._copies = body.n if is_repeated else 1
        self._prompt_tokens = 0

    def add_prompt(self, length: int) -> None:
        self._prompt_tokens += length * self._copies
        self.weight += length * self._copies * self._per_prompt_token
        product = "the prompts' tokens" + " times n" * (self._copies > 1)
        _require(product, self._prompt_tokens, limits.MAX_PROMPT_TOKENS, "prompt")
        self.require_room(0)

    @property
    def most_tokens(self) -> int:
        """The longest that each sample's output may be."""
        most = limits.MAX_OUTPUT_TOKENS
        if self._per_output_token:
            most = (limits.MAX_LOGPROBS - self._prompt_logprobs) // self._per_output_token
        return max(most // self._samples, 1)

    def require_room(self, max_tokens: int) -> None:
        tokens = self._samples * max_tokens
        _require("prompts times n times max_tokens", tokens, limits.MAX_OUTPUT_TOKENS, "max_tokens")
        logprobs = self._prompt_logprobs + tokens * self._per_output_token
        product = "the log-probabilities in the answer (prompts times n times tokens times entries)"
        _require(product, logprobs, limits.MAX_LOGPROBS, "logprobs")

    @property
    def _prompt_logprobs(self) -> int:
        return self._prompt_tokens * self._per_prompt_token


def _require(product: str, found: int, most: int, param: str) -> None:
    if found > most:
        raise ApiError(400, f"{product} must be at most {most}, not {found}", param)
