name: HuggingFaceTB/SmolLM2-1.7B-Instruct
thinking:
  prompted: true
