"""transformers as a correct engine of another make, at several precisions."""

import pytest

from testkit.faults import row
from testkit.judging import as_npy

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
_UNQUANTISED = ("lm_head", "gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba")
MISREADINGS = {
    "norm_topk_prob": {"norm_topk_prob": False},
    "rope_theta": {"rope_theta": 1e6},
    "partial_rotary_factor": {"partial_rotary_factor": 1.0},
    "rms_norm_eps": {"rms_norm_eps": 1e-5},
    "norm_gain": {},
}


class Transformers:
    """`kind` is float32, bfloat16, or bfloat16 with "int4" weights, "fp8 KV", or activations in
    "fp8" or "fp4".

    `misread` names one of `MISREADINGS`, which makes it a faulty engine.
    """

    def __init__(self, folder, kind, misread=None):
        dtype = torch.float32 if kind == "float32" else torch.bfloat16
        config = transformers.AutoConfig.from_pretrained(folder)
        for key, value in MISREADINGS[misread].items() if misread else ():
            setattr(config, key, value)
            if key in config.rope_parameters:
                config.rope_parameters[key] = value
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, config=config
        )
        self._chosen = []
        self._fp8_cache = kind == "fp8 KV"
        for name, module in self.model.named_modules():
            if misread == "norm_gain" and type(module).__name__.endswith("RMSNorm"):
                module.weight.data += 1  # As if a converter had added the 1 already.
            last = name.rpartition(".")[2]
            is_linear = isinstance(module, torch.nn.Linear) and last not in _UNQUANTISED
            if not is_linear and last != "experts":
                continue
            if last == "experts":
                module.register_forward_pre_hook(lambda _, x: self._chosen.append(x[1]))
            if kind == "fp8":
                module.register_forward_pre_hook(lambda _, x: (_in_fp8(x[0]), *x[1:]))
            if kind == "fp4":
                module.register_forward_pre_hook(lambda _, x: (_in_four_bits(x[0]), *x[1:]))
            if kind == "nvfp4":
                module.register_forward_pre_hook(lambda _, x: (_in_nvfp4(x[0]), *x[1:]))
            if kind == "int4":
                for weight in module.parameters():
                    weight.data = _in_four_bits(weight.data)

    @torch.inference_mode()
    def generated(self, prompts, params, seed=0):
        """Return rows for `verify`. The prompts must all have the same length."""
        torch.manual_seed(seed)
        self._chosen.clear()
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
            if self._fp8_cache:
                _round_kv(cache)
            logits = out.logits[:, -1].float()
            if params.temperature:
                filtered = transformers.LogitsProcessorList(filters)(ids, logits)
                ids = filtered.softmax(-1).multinomial(1)
            else:
                ids = logits.argmax(-1, keepdim=True)
            tokens.append(ids)
            logprobs.append(logits.log_softmax(-1).gather(1, ids))
        tokens = torch.cat(tokens, 1).tolist()
        logprobs = torch.cat(logprobs, 1).tolist()
        return [
            row(index, prompt, tokens[index], logprobs[index], params)
            for index, prompt in enumerate(prompts)
        ]

    def with_routes(self, rows):
        """Add the experts of the rows that were generated last, in the way that vLLM sends them."""
        layers = self.model.config.num_hidden_layers
        calls = [x.reshape(len(rows), -1, x.shape[-1]) for x in self._chosen]
        routes = torch.stack([torch.cat(calls[at::layers], 1) for at in range(layers)], 2).numpy()
        return [
            row | {"routed_experts": as_npy(own)} for row, own in zip(rows, routes, strict=True)
        ]


def _round_kv(cache):
    for layer in cache.layers:
        for name in ("keys", "values"):
            if (x := getattr(layer, name, None)) is not None:
                setattr(layer, name, x.to(torch.float8_e4m3fn).to(x.dtype))


def _in_fp8(x):
    """Round activations to FP8, with a scale for each token and each 128 inputs."""

    def group(part):
        scale = part.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
        return (part / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    return torch.cat(list(map(group, x.float().split(128, -1))), -1).to(x.dtype)


def _in_nvfp4(x):
    """Round activations to E2M1, with an FP8 scale for each 16 inputs."""
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    groups = x.float().unflatten(-1, (-1, 16))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 6
    unit = scale.max() / 448
    scale = (scale / unit).to(torch.float8_e4m3fn).float().clamp(min=2**-9) * unit
    nearest = levels[((groups / scale).abs()[..., None] - levels).abs().argmin(-1)]
    return (groups.sign() * nearest * scale).flatten(-2).to(x.dtype)


def _in_four_bits(weight):
    """Round weights to the nearest of 15 levels, with a scale for each 16 inputs."""
    groups = weight.float().unflatten(-1, (-1, 16))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 7
    return ((groups / scale).round() * scale).flatten(-2).to(weight.dtype)
