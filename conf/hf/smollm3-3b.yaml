name: HuggingFaceTB/SmolLM3-3B
thinking:
  temperature: 0.6
  top_p: 0.95
