task:
  length: 4
  examples: 100
