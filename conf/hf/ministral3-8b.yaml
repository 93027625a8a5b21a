# The repository without -BF16 holds FP8 weights, which fetch a kernel from the Hub. The reasoning checkpoint's chat
# template inserts its own system prompt, so none is given here.
name: mistralai/Ministral-3-8B-Instruct-2512-BF16
reference_tokenizer: Qwen/Qwen3-8B
thinking:
  name: mistralai/Ministral-3-8B-Reasoning-2512
  temperature: 0.7
  top_p: 0.95
