defaults:
  - /model: smoke
  - /optim: smoke

task:
  boxes: 3
  objects: 12
  operations: 2
  shuffled: 0.5
  worlds: 100
  examples: 100
  trials: 10

train:
  steps: 60
  lm_steps: 0
  loss_weights: {trace: 1, answer: 1}
  batch_size: 16
  checkpoints: 3
  evaluations: 3
  track: []
