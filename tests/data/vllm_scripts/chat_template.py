from vllm import LLM, SamplingParams

llm = LLM(
    "Qwen/Qwen3.5-0.8B", gpu_memory_utilization=0.8, limit_mm_per_prompt={"image": 0}, swap_space=4
)
tokenizer = llm.get_tokenizer()
chat = [{"role": "user", "content": "Close the file."}]
text = tokenizer.apply_chat_template(
    chat, tokenize=False, add_generation_prompt=True, enable_thinking=False
)
params = SamplingParams(temperature=0, max_tokens=8, stop_token_ids=[tokenizer.eos_token_id])
(by_text,) = llm.generate([text], params, use_tqdm=False)
(by_chat,) = llm.chat(chat, params, chat_template_kwargs={"enable_thinking": False})
assert by_text.prompt_token_ids == by_chat.prompt_token_ids == tokenizer(text).input_ids
print(tokenizer.decode(by_text.outputs[0].token_ids, skip_special_tokens=True))
