name: zai-org/GLM-4-9B-0414
reference_tokenizer: Qwen/Qwen3-8B
thinking:
  name: zai-org/GLM-Z1-9B-0414
  temperature: 0.6
  top_p: 0.95
  top_k: 40
