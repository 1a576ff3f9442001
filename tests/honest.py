"""transformers as an honest engine, at several precisions."""

import pytest
from faults import row

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
_KEPT_WIDE = ("lm_head", "gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba")


class Transformers:
    """`kind` is float32, bfloat16, fp8 (bfloat16 with FP8 activations) or int4 (of weights)."""

    def __init__(self, folder, kind):
        dtype = torch.float32 if kind == "float32" else torch.bfloat16
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        for name, module in self.model.named_modules():
            last = name.rpartition(".")[2]
            if last == "experts" or (
                isinstance(module, torch.nn.Linear) and last not in _KEPT_WIDE
            ):
                if kind == "fp8":
                    module.register_forward_pre_hook(lambda _, x: (_in_fp8(x[0]), *x[1:]))
                for weight in module.parameters() if kind == "int4" else ():
                    weight.data = _in_four_bits(weight.data)

    @torch.inference_mode()
    def generated(self, prompts, params, seed=0):
        """Rows for `verify`, from prompts of one length."""
        torch.manual_seed(seed)
        filters = [
            transformers.TemperatureLogitsWarper(float(params.temperature or 1)),
            transformers.TopKLogitsWarper(params.top_k or 10**9),
            transformers.TopPLogitsWarper(params.top_p),
        ]
        ids = torch.tensor(prompts)
        cache = None
        tokens = []
        logprobs = []
        for _ in range(params.max_tokens):
            out = self.model(ids, cache=cache, use_cache=True, logits_to_keep=1)
            cache = out.cache
            logits = out.logits[:, -1].float()
            if params.temperature:
                ids = (
                    transformers.LogitsProcessorList(filters)(ids, logits)
                    .softmax(-1)
                    .multinomial(1)
                )
            else:
                ids = logits.argmax(-1, keepdim=True)
            tokens.append(ids)
            logprobs.append(logits.log_softmax(-1).gather(1, ids))
        each = zip(
            prompts, torch.cat(tokens, 1).tolist(), torch.cat(logprobs, 1).tolist(), strict=True
        )
        return [row(index, *parts, params) for index, parts in enumerate(each)]


def _in_fp8(x):
    """With a scale for each token and 128 inputs."""

    def group(part):
        scale = part.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
        return (part / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    return torch.cat(list(map(group, x.float().split(128, -1))), -1).to(x.dtype)


def _in_four_bits(weight):
    """To the nearest of 15 levels, with a scale for each 16 inputs."""
    groups = weight.float().unflatten(-1, (-1, 16))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 7
    return ((groups / scale).round() * scale).flatten(-2).to(weight.dtype)
