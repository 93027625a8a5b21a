name: nvidia/NVIDIA-Nemotron-3-Nano-4B-BF16
reference_tokenizer: Qwen/Qwen3-8B
thinking:
  temperature: 1.0
  top_p: 0.95
