# @package _global_
# For a task of one's own that has `grows`. The run ends soon after the last level is mastered.
defaults:
  - /model: standard
  - /optim: standard
  - _self_

optim:
  decay_steps: 500

train:
  steps: 6000
  lm_steps: 0
  loss_weights: {trace: 1, answer: 1}
  batch_size: 32
  mastery: 0.8
  mixed_every: null  # Every batch has all levels so far.
  checkpoints: 30
  evaluations: 15
  track: []
  log_every: 20
