defaults:
  - /model: standard
  - /optim: boxes
  - _self_

task:
  boxes: 4
  objects: 20
  mean_objects: 2
  operations: 3
  shuffled: 1
  curriculum: mastery
  worlds: 2000
  examples: 1500

model:
  rope_base: 100

optim:
  schedule: wsd
  decay_steps: 400

train:
  steps: 6000
  lm_steps: 0
  loss_weights: {trace: 1, answer: 1}
  batch_size: 32
  mastery: 0.95
  mixed_every: null
  checkpoints: 60
  evaluations: 30
  eval_blocks: 10
  track: []
  log_every: 20
