"""`LLM`, the public class. It checks a caller's arguments and drives the engine."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from inspect import Parameter, Signature, signature
from itertools import count
from typing import Any

import numpy as np
from jaxtyping import Float32

from mtp_jax.checkpoint.update import NewWeights
from mtp_jax.engine.build import build_engine
from mtp_jax.engine.engine import Engine
from mtp_jax.engine.options import Options
from mtp_jax.engine.outputs import RequestOutput, Stats
from mtp_jax.engine.request import Request, sample_seed
from mtp_jax.engine.vllm_options import refuse_unknown, without_vllm_options
from mtp_jax.errors import CheckpointError, InputError, require_bool, require_int
from mtp_jax.limits import MAX_DRAFTS
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.sampling.structured import StructuredOutputsParams
from mtp_jax.text.frontend import Prompt
from mtp_jax.text.messages import Conversation, is_several
from mtp_jax.text.reply import ReplyParser
from mtp_jax.text.script_tokenizer import ScriptTokenizer
from mtp_jax.text.tool_schemas import Tools
from mtp_jax.utils.forking import require_not_forked
from mtp_jax.utils.progress import progress_bar

_Params = SamplingParams | Sequence[SamplingParams] | None


def _signature_from_options() -> Signature:
    """`LLM` takes the fields of `Options`, and a seed. Only the model may be positional."""
    model, *others = signature(Options).parameters.values()
    keywords = [other.replace(kind=Parameter.KEYWORD_ONLY) for other in others]
    seed = Parameter("seed", Parameter.KEYWORD_ONLY, default=None, annotation=int | None)
    instance = Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)
    return Signature([instance, model, *keywords, seed], return_annotation=None)


_SIGNATURE = _signature_from_options()


class LLM:
    """A model and the engine that runs it.

    A request's tokens and log-probabilities depend only on the weights, `dtype`, `kernels`, the
    mesh, its prompt, its parameters and its seed. The logits at a position are the same whether the
    tokens up to it were prompt or output. Calls from several threads run one at a time.

    `model` is a folder or a hub id, and defaults to the demo. The other options are keyword
    arguments with vLLM's names, and docs/usage.md describes them.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        given = without_vllm_options({"model": model, **options}, list(_SIGNATURE.parameters)[1:])
        arguments = _SIGNATURE.bind(self, **given).kwargs
        seed = arguments.pop("seed", None)
        self._seed = None if seed is None else require_int("seed", seed, -(2**63), 2**64 - 1)
        self._unseeded = count(1)
        engine = build_engine(Options(model, **arguments))
        self._open_engine: Engine | None = engine
        self._engine_lock = engine.lock
        self._serial = count()

    __init__.__signature__ = _SIGNATURE  # type: ignore[attr-defined]

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise RuntimeError("this LLM has been closed")
        return self._open_engine

    @property
    def _lock(self) -> AbstractContextManager[Any]:
        """Whatever uses the devices holds this."""
        require_not_forked()
        return self._engine_lock

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its output can have together."""
        return self._engine.capacity.max_model_len

    def get_default_sampling_params(self, *, max_tokens: int | None = 16) -> SamplingParams:
        """The checkpoint's generation config, which applies when a call gives no parameters.

        `max_tokens` is used if the config has no limit of its own.
        """
        params = SamplingParams(max_tokens=max_tokens)
        try:
            return replace(params, **self._engine.frontend.sampling_defaults)
        except InputError as error:
            raise CheckpointError(f"generation_config.json: {error}") from error

    def get_tokenizer(self) -> ScriptTokenizer:
        """The engine's tokenizer and chat template, under the names that transformers uses."""
        return ScriptTokenizer(self._engine.frontend)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        """One output per prompt, in order. If any prompt or parameter is bad, nothing runs.

        A prompt is a str or {"prompt_token_ids": [...]}. Give one SamplingParams, or one each.
        `use_tqdm` shows progress on standard error.
        """
        refuse_unknown(vllm_options)
        batch: Any = prompts if isinstance(prompts, list | tuple) else [prompts]
        each = self._params_for_each(sampling_params, len(batch))
        requests = []
        for index, (prompt, params) in enumerate(zip(batch, each, strict=True)):
            with _naming_prompt(index, len(batch)):
                requests.append(self._request(str(next(self._serial)), prompt, params))
        progress = progress_bar("Generating", len(requests), shown=use_tqdm)
        with self._lock, self._engine.exclusive(), progress as advance:
            for request in requests:
                self._engine.add(request)
            while self._engine.has_unfinished_requests():
                advance(sum(not request.unfinished for request in self._engine.step()))
        return [request.output() for request in requests]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        continue_final_message: bool = False,
        chat_template: str | None = None,
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        """`generate` for one conversation, or for a list of them. Each output has a `reply`."""
        conversations: Any = messages if is_several(messages) else [messages]
        prompts = [
            self.chat_prompt(
                conversation,
                add_generation_prompt=add_generation_prompt,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
                continue_final_message=continue_final_message,
                chat_template=chat_template,
            )
            | {"cache_salt": cache_salt}
            for conversation in conversations
        ]
        each = [
            _with_tool_choice(params, tools, tool_choice)
            for params in self._params_for_each(sampling_params, len(prompts))
        ]
        results = self.generate(prompts, each, use_tqdm=use_tqdm, **vllm_options)
        return [_with_replies(one, None if tool_choice == "none" else tools) for one in results]

    def chat_prompt(
        self,
        messages: Conversation,
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        limit: int | None = None,
        continue_final_message: bool = False,
        chat_template: str | None = None,
    ) -> dict[str, Any]:
        """The prompt that the chat template makes of a conversation, for `add_request`.

        More than `limit` tokens are refused; by default, more than `max_model_len`.
        """
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise InputError(
                f"chat_template_kwargs must be a dict, not {chat_template_kwargs!r:.60}"
            )
        variables = {
            "add_generation_prompt": require_bool("add_generation_prompt", add_generation_prompt),
            "continue_final_message": require_bool(
                "continue_final_message", continue_final_message
            ),
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        most, name = self._limit(limit)
        template = self._engine.frontend.template(chat_template, tools)
        text, ids = template.render(messages, most, variables, name)
        return {"prompt": text, "prompt_token_ids": ids}

    def tokenize(
        self, text: str, *, add_special_tokens: bool = True, limit: int | None = None
    ) -> list[int]:
        """The ids of a prompt, with `limit` as in `chat_prompt`."""
        if not isinstance(text, str):
            raise InputError(f"text must be a str, not {text!r:.60}")
        most, name = self._limit(limit)
        tokenizer = self._engine.frontend.need_tokenizer("a text prompt")
        ids = tokenizer.encode(text, most, name, templated=not add_special_tokens)
        if len(ids) > most:
            raise InputError(f"the prompt has {len(ids)} tokens, more than {name}={most}")
        return ids

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """The text of these tokens."""
        frontend = self._engine.frontend
        tokenizer = frontend.need_tokenizer("detokenizing")
        return tokenizer.decode(frontend.check_ids(token_ids), skip_special=skip_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """A token's UTF-8, which may be part of a character."""
        frontend = self._engine.frontend
        return frontend.need_tokenizer("detokenizing").token_bytes(*frontend.check_ids([token_id]))

    def score(
        self, prompts: Prompt | Sequence[Prompt], *, use_tqdm: bool = True
    ) -> list[Float32[np.ndarray, " _"]]:
        """One array per prompt, with each token's raw log-probability given the tokens before it.

        The values have the bits that `generate` reports as raw `logprobs` and `prompt_logprobs`.
        Nothing predicts the first token, so its value is NaN. A prompt is given as for `generate`,
        and may fill `max_model_len`. Logits that are not finite raise FloatingPointError.
        """
        batch: Any = prompts if isinstance(prompts, list | tuple) else [prompts]
        frontend = self._engine.frontend
        checked = []
        for index, prompt in enumerate(batch):
            with _naming_prompt(index, len(batch)):
                _, tokens = frontend.read_prompt(prompt, self.max_model_len)
            checked.append(np.array(tokens, np.int32))  # A list takes up to ten times the memory.
        results = []
        progress = progress_bar("Scoring", len(batch), shown=use_tqdm)
        with self._lock, self._engine.scoring() as scorer, progress as advance:
            for index, logprobs in enumerate(scorer.logprobs(ids.tolist() for ids in checked)):
                with _naming_prompt(index, len(batch)):
                    _require_finite_logits(logprobs)
                results.append(logprobs)
                advance(1)
        return results

    def logits(self, token_ids: Sequence[int]) -> Float32[np.ndarray, "T vocab"]:
        """Row t scores the token after `token_ids[t]`, through the engine's prefill."""
        tokens = self._engine.frontend.read_ids(token_ids, self.max_model_len)
        with self._lock, self._engine.scoring() as scorer:
            return scorer.logits(tokens)

    def draft_logits(
        self, token_ids: Sequence[int], depth: int
    ) -> Float32[np.ndarray, "depth vocab"]:
        """The logits of greedy drafts, from the block drafter or else from the MTP head.

        Row 0 scores the token after `token_ids`.
        """
        tokens = self._engine.frontend.read_ids(token_ids, self.max_model_len)
        drafter = self._engine.setup.drafting.block_drafter
        depth = require_int("depth", depth, 1, drafter.max_drafts if drafter else MAX_DRAFTS)
        if not (drafter or self._engine.setup.config.has_head):
            raise CheckpointError(
                "the checkpoint has no MTP head (its mtp.* tensors), so it cannot draft"
            )
        if len(tokens) < 2:
            raise InputError(
                "drafting needs 2 tokens: one for a hidden state, and the one after it"
            )
        with self._lock, self._engine.scoring() as scorer:
            return scorer.draft_logits(tokens, depth)

    def add_request(
        self, request_id: str, prompt: Prompt, params: SamplingParams | None = None
    ) -> None:
        """Queue a request for `step`, under an id that no unfinished request has."""
        self.prepare_request(request_id, prompt, params)()

    def prepare_request(
        self, request_id: str, prompt: Prompt, params: SamplingParams | None = None
    ) -> Callable[[], None]:
        """Check a request and compile its grammar, and return a function that queues it once.

        This is the slow part of `add_request`, and another thread may take steps meanwhile.
        """
        if not isinstance(request_id, str):
            raise InputError(f"request_id must be a str, not {request_id!r:.60}")
        unqueued = [self._request(request_id, prompt, params)]

        def queue() -> None:
            with self._lock:
                if not unqueued:
                    raise InputError(f"request {request_id!r} has been queued already")
                self._engine.add(unqueued[0])
                unqueued.clear()

        return queue

    def step(
        self, *, deltas: bool = False, until: Callable[[list[str]], bool] | None = None
    ) -> list[RequestOutput]:
        """Run one prefill or decode; return the output so far of each request that advanced.

        With `deltas`, a result holds only what is new since the request's previous delta, so the
        call takes no longer as the answers grow. `until` is given the ids of the requests that each
        step has advanced, and more steps follow until it returns true or a request has ended.
        """
        require_bool("deltas", deltas)
        if not (until is None or callable(until)):
            raise InputError(f"until must be a function, not {until!r:.60}")
        with self._lock:
            advanced: dict[str, Request] = {}
            while True:
                latest = {request.id: request for request in self._engine.step()}
                advanced |= latest
                if until is None or until(list(latest)) or not self.has_unfinished_requests():
                    break
                if not all(request.unfinished for request in latest.values()):
                    break
            if deltas:
                return [delta for request in advanced.values() if (delta := request.delta())]
            return [request.output() for request in advanced.values()]

    def abort_request(self, request_id: str, *, delta: bool = False) -> RequestOutput | None:
        """End a request and return what it had produced; None if it is not running.

        With `delta`, the result holds only what is new since the last of `step(deltas=True)`.
        """
        require_bool("delta", delta)
        with self._lock:
            request = self._engine.abort(request_id)
            if request is None:
                return None
            return request.delta() if delta else request.output()

    def has_unfinished_requests(self) -> bool:
        return self._engine.has_unfinished_requests()

    def stats(self) -> Stats:
        with self._lock:
            return self._engine.stats()

    def reset_prefix_cache(self) -> None:
        with self._lock:
            self._engine.reset_prefix_cache()

    def update_weights(self, weights: NewWeights) -> None:
        """Swap in new weights, and empty the prefix cache.

        Give a checkpoint of the same model, or any of its tensors from JAX, NumPy or torch under
        their published names. They are copied, and all are checked before the first is swapped.
        No step compiles again, unless a float32 engine gets a matrix of another float type.
        """
        with self._lock:
            self._engine.update_weights(weights)

    def sleep(self, level: int = 1) -> None:
        """Free the devices' memory until `wake_up`, as for the training phase of an RL loop.

        Level 1 drops the caches and moves the weights to the host. Level 2 also drops the target
        model's weights, so `update_weights` must then give all of them. Level 0 frees nothing.
        """
        with self._lock:
            self._engine.sleep(require_int("level", level, 0, 2))

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Undo `sleep`, or only its `tags`, "weights" or "kv_cache". Return whether it is awake."""
        with self._lock:
            return self._engine.wake_up(tags)

    def is_sleeping(self) -> bool:
        """Whether it needs `wake_up`, or weights that it has dropped, before it can run."""
        return self._engine.is_sleeping

    def warm_up(self) -> None:
        """Compile every program now instead of at its first use, so that no request waits."""
        with self._lock:
            self._engine.warm_up()

    def warm_up_in_background(self) -> Future[None]:
        """Compile a few programs that can serve any request, and the faster ones in a thread.

        No request waits for a compilation once this returns. The future ends when the thread
        does, and holds its error if it failed. Cancelling it stops the thread.
        """
        with self._lock:
            return self._engine.warm_up_in_background()

    def close(self) -> None:
        """Free the weights, the caches and the programs now, and drop any unfinished requests.

        Programs that another engine uses stay. Closing it again does nothing.
        """
        with self._lock:
            if self._open_engine is not None:
                self._open_engine.close()
                self._open_engine = None

    def _request(self, request_id: str, prompt: Prompt, params: Any) -> Request:
        params = self.get_default_sampling_params() if params is None else params
        if self._seed is not None and isinstance(params, SamplingParams) and params.seed is None:
            # Twice, so that it differs from each sample's of a request that has the same seed.
            params = replace(
                params, seed=sample_seed(sample_seed(self._seed, 2**63), next(self._unseeded))
            )
        return self._engine.new_request(request_id, prompt, params)

    def _params_for_each(self, given: _Params, prompts: int) -> Sequence[Any]:
        each = given if isinstance(given, list | tuple) else [given] * prompts
        if len(each) != prompts:
            raise InputError(f"there are {prompts} prompts but {len(each)} sampling parameters")
        return [self.get_default_sampling_params() if one is None else one for one in each]

    def _limit(self, limit: int | None) -> tuple[int, str]:
        if limit is None:
            return self.max_model_len, "max_model_len"
        return require_int("limit", limit, 1), "limit"


def engine_of(llm: LLM) -> Engine:
    """The internal interface, for this package's tools. It is not public."""
    return llm._engine  # noqa: SLF001


@contextmanager
def _naming_prompt(index: int, count: int) -> Iterator[None]:
    """If a call has several prompts, an error says which of them it is about."""
    try:
        yield
    except (InputError, FloatingPointError) as error:
        if count == 1:
            raise
        raise type(error)(f"prompt {index}: {error}") from None


def _require_finite_logits(logprobs: Float32[np.ndarray, " T"]) -> None:
    failed = np.flatnonzero(np.isnan(logprobs[1:]))
    if failed.size:
        raise FloatingPointError(f"the logits for position {failed[0] + 1} are NaN or infinite")


def _with_tool_choice(params: Any, tools: Tools | None, tool_choice: object) -> Any:
    if not isinstance(params, SamplingParams):  # `generate` says what is wrong with it.
        return params
    form = params.structured_outputs
    body = {"structured_outputs": form, "tools": tools, "tool_choice": tool_choice}
    structured = StructuredOutputsParams.from_request(body)
    return params if structured == form else replace(params, structured_outputs=structured)


def _with_replies(result: RequestOutput, tools: Tools | None) -> RequestOutput:
    outputs = [
        replace(out, reply=ReplyParser(result.prompt, tools).feed(out.text, last=True))
        for out in result.outputs
    ]
    return replace(result, outputs=outputs)
