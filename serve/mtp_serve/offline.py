"""Answering requests as the server would, without HTTP. `mtp-jax batch` uses it for OpenAI batches.

This is the only module of `mtp_serve` that code outside the server may import.
"""

from collections.abc import Generator, Mapping
from typing import Any

from mtp_jax import LLM, InputError, RequestOutput, SamplingParams
from mtp_serve import schema
from mtp_serve.bodies import validated
from mtp_serve.errors import ApiError
from mtp_serve.jobs import RequestReader, as_bad_request
from mtp_serve.routes.answers import Json
from mtp_serve.routes.chat import ChatAnswer
from mtp_serve.routes.completions import TextAnswer

__all__ = ["ApiError", "OfflineServer"]

_CHAT = "/v1/chat/completions"
_TEXT = "/v1/completions"


class OfflineServer:
    """Turns a request's body into prompts, and their outputs into the body of the response."""

    def __init__(self, llm: LLM, model_name: str, template_defaults: Mapping[str, Any]) -> None:
        llm.get_default_sampling_params()  # A bad generation config is no request's fault.
        self._llm = llm
        self._model_name = model_name
        self._reader = RequestReader(llm, [model_name], template_defaults)

    def answer(
        self,
        method: object,
        url: object,
        body: Mapping[str, Any],
        *,
        defaults: Mapping[str, Any],
        request_id: str,
    ) -> Generator[list[tuple[Any, SamplingParams]], list[RequestOutput], Json]:
        """Yield a request's prompts once, be sent their outputs, and return the response's body.

        The caller runs the engine, and throws in the InputError if the engine refuses a prompt.
        `defaults` are the sampling parameters that apply where the body has none. The response
        holds nothing that varies from run to run: no time, no random id and no cache hits.

        Raises:
            ApiError: The server would have answered with this error.
        """
        answer: ChatAnswer | TextAnswer
        with as_bad_request():
            parsed = _parse(method, url, body, defaults)
            if isinstance(parsed, schema.Chat):
                job = self._reader.chat(parsed)
                answer = ChatAnswer(parsed, self._model_name, self._llm)
            else:
                job = self._reader.completion(parsed)
                answer = TextAnswer(parsed, self._model_name, self._llm)
            results = yield list(job)
        response = answer.whole(results)
        response["id"] = f"{answer.prefix}-{request_id}"
        response["created"] = 0
        del response["usage"]["prompt_tokens_details"]
        return response


def _parse(
    method: object, url: object, body: Mapping[str, Any], defaults: Mapping[str, Any]
) -> schema.Chat | schema.Completion:
    url = url or (_CHAT if "messages" in body else _TEXT)
    if method not in (None, "POST") or url not in (_CHAT, _TEXT):
        raise InputError(f"only a POST to {_CHAT} or {_TEXT} is answered, not {method} {url}")
    if body.get("stream"):
        raise ApiError(400, "a batch cannot stream", "stream")
    fields = dict(defaults)
    if url == _CHAT and "logprobs" in defaults and body.get("logprobs") is not False:
        # In a chat, `logprobs` is a switch and `top_logprobs` is the count.
        fields |= {"logprobs": True, "top_logprobs": defaults["logprobs"]}
    fields |= {name: value for name, value in body.items() if not schema.is_unset(name, value)}
    return validated(schema.Chat, fields) if url == _CHAT else validated(schema.Completion, fields)
