# Noise in the updates is what holds `standard` at each level. So the batches are larger, and Muon is slower.
defaults:
  - /corpus: letters
  - /model: standard
  - /optim: fast

task:
  window: 96
  evaluation_blocks: 100
  curriculum: mastery

train:
  steps: 8000
  loss_weights: {count: 8, marker: 4, structure: 16}
  lm_steps: 0
  batch_size: 12
  batch_tokens: 1600
  mastery: 0.5
  mixed_every: 4
  checkpoints: 32
  evaluations: 16
  eval_blocks: 5
  track: [heads]
  log_every: 20
