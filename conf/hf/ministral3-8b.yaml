name: mistralai/Ministral-3-8B-Instruct-2512
reference_tokenizer: Qwen/Qwen3-8B
thinking:
  name: mistralai/Ministral-3-8B-Reasoning-2512
  temperature: 0.7
  top_p: 0.95
