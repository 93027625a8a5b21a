defaults:
  - /model: boxes
  - /optim: boxes

task:
  boxes: 4
  objects: 20
  operations: 3
  shuffled: 1
  curriculum: 0.2
  worlds: 2000
  examples: 1500

train:
  steps: 3000
  lm_steps: 0
  loss_weights: {trace: 1, answer: 1}
  batch_size: 32
  checkpoints: 10
  evaluations: 10
  track: []
  log_every: 20
