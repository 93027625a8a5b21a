defaults:
  - /corpus: letters
  - /model: smoke
  - /optim: smoke

task:
  window: 24
  max_count: 5
  pool_size: 20
  selection_blocks: 10

train:
  steps: 60
  lm_steps: 10
  loss_weights: {count: 8, marker: 8, structure: 16}
  batch_size: 16
  checkpoints: 6
  evaluations: 3
