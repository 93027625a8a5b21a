name: google/gemma-4-E4B-it
reference_tokenizer: Qwen/Qwen3-8B
thinking:
  temperature: 1.0
  top_p: 0.95
  top_k: 64
