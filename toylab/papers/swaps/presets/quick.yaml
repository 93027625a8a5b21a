task:
  length: 12

train:
  steps: 1000
  batch_size: 16
  batch_tokens: 1200
  mastery: 0.6
  evaluations: 4
