name: nvidia/NVIDIA-Nemotron-Nano-9B-v2
reference_tokenizer: Qwen/Qwen3-8B
thinking:
  system: /think
  off_system: /no_think
  temperature: 0.6
  top_p: 0.95
