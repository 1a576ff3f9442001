"""What `LLM.get_tokenizer` returns: the parts of transformers' tokenizer that scripts use."""

import sys
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from mtp_jax.text.frontend import Frontend
from mtp_jax.text.messages import Conversation, is_several

_NO_LIMIT = sys.maxsize // 8


class Encoding(dict[str, Any]):
    """As in transformers, its entries are attributes too."""

    def __init__(self, input_ids: list[Any], attention_mask: list[Any]) -> None:
        super().__init__(input_ids=input_ids, attention_mask=attention_mask)
        self.input_ids = input_ids
        self.attention_mask = attention_mask


class ScriptTokenizer:
    """It gives the very ids that the engine uses, and neither pads nor truncates."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._tokenizer = tokenizer = frontend.need_tokenizer("get_tokenizer")
        self.init_kwargs = deepcopy(tokenizer.settings)
        self.bos_token = tokenizer.named_token("bos_token")
        self.eos_token = tokenizer.named_token("eos_token")
        self.pad_token = tokenizer.named_token("pad_token")
        self.bos_token_id = self._id_of(self.bos_token)
        self.eos_token_id = self._id_of(self.eos_token)
        self.pad_token_id = self._id_of(self.pad_token)

    @property
    def chat_template(self) -> str | None:
        return self._frontend.template_source

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> Encoding:
        if isinstance(text, str):
            ids = self.encode(text, add_special_tokens)
            return Encoding(ids, [1] * len(ids))
        rows = [self.encode(one, add_special_tokens) for one in text]
        return Encoding(rows, [[1] * len(row) for row in rows])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, _NO_LIMIT, templated=not add_special_tokens)

    def decode(self, token_ids: int | Sequence[int], skip_special_tokens: bool = False) -> str:
        ids = self._frontend.check_ids([token_ids] if isinstance(token_ids, int) else token_ids)
        return self._tokenizer.decode(ids, skip_special=skip_special_tokens)

    def batch_decode(
        self, sequences: Sequence[Sequence[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        return self._id_of(tokens) if isinstance(tokens, str) else list(map(self._id_of, tokens))

    def apply_chat_template(
        self,
        conversation: Conversation | Sequence[Conversation],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """The ids or the text of a conversation, or a list of them for several.

        As with vLLM's tokenizer, the ids come as a plain list unless `return_dict` is set.
        """
        if unsupported := variables.keys() & {"return_tensors", "padding", "truncation"}:
            raise TypeError(f"apply_chat_template does not take {min(unsupported)} here")
        variables |= {"tools": tools, "add_generation_prompt": add_generation_prompt}
        template = self._frontend.template(variables.pop("chat_template", None), tools)
        several = is_several(conversation)
        conversations: Any = conversation if several else [conversation]
        rendered = [template.render(one, _NO_LIMIT, variables, "limit") for one in conversations]
        results = [ids if tokenize else text for text, ids in rendered]
        if not (tokenize and return_dict):
            return results if several else results[0]
        rows = [ids for _, ids in rendered]
        masks = [[1] * len(row) for row in rows]
        return Encoding(rows, masks) if several else Encoding(rows[0], masks[0])

    def _id_of(self, token: str | None) -> int | None:
        return None if token is None else self._tokenizer.token_id(token)
