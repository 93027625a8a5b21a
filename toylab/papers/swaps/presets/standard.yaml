optim:
  decay_steps: 200

train:
  steps: 2000
  batch_size: 16
  batch_tokens: 1200
  mastery: 0.6
  checkpoints: 20
  evaluations: 4
