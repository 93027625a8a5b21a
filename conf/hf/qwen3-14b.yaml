name: Qwen/Qwen3-14B
reference_tokenizer: Qwen/Qwen3-8B
thinking:
  temperature: 0.6
  top_p: 0.95
  top_k: 20
