defaults:
  - /corpus: letters
  - /model: laptop
  - /optim: quick

task:
  window: 96
  evaluation_blocks: 100
  curriculum: 0.1

train:
  steps: 9000
  loss_weights: {count: 8, marker: 4, structure: 16}
  lm_steps: 0
  batch_size: 16
  checkpoints: 10
  evaluations: 10
  log_every: 20
