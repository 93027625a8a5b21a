# @package _global_
defaults:
  - /model: standard
  - /optim: standard

task:
  boxes: 4
  objects: 20
  operations: 3
  shuffled: 1
  curriculum: mastery
  worlds: 2000
  examples: 1500

optim:
  decay_steps: 400

train:
  steps: 12000
  lm_steps: 0
  loss_weights: {trace: 1, answer: 1}
  batch_size: 16
  batch_tokens: 600
  mastery: 0.9
  mixed_every: null
  checkpoints: 24
  evaluations: 24
  track: []
  log_every: 20
