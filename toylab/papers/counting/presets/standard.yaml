defaults:
  - /corpus: letters
  - /model: standard
  - /optim: standard

task:
  window: 96
  evaluation_blocks: 100
  curriculum: mastery

train:
  steps: 16000
  loss_weights: {count: 8, marker: 4, structure: 16}
  lm_steps: 0
  batch_size: 12
  batch_tokens: 800
  checkpoints: 32
  evaluations: 16
  eval_blocks: 5
  track: [heads]
  log_every: 20
