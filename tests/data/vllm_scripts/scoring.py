from vllm import LLM, SamplingParams, TokensPrompt

llm = LLM(
    model="Qwen/Qwen3.5-0.8B", max_logprobs=5, disable_log_stats=True, enable_chunked_prefill=True
)
ids = llm.get_tokenizer().encode("return self.name", add_special_tokens=False)
params = SamplingParams(max_tokens=1, prompt_logprobs=1, logprobs=5)
(output,) = llm.generate([TokensPrompt(prompt_token_ids=ids)], sampling_params=params)
pairs = zip(ids[1:], output.prompt_logprobs[1:], strict=True)
print(sum(entry[token].logprob for token, entry in pairs))
