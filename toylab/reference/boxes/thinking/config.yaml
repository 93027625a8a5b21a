mode: thinking
experiment: standard
seed: 201
init_from: null
task:
  name: boxes
  boxes: 4
  objects: 20
  max_objects: 3
  mean_objects: 2.0
  operations: 3
  kinds:
  - put
  - remove
  - move
  shuffled: 1.0
  curriculum: mastery
  scenarios: []
  seed: 21234
  worlds: 2000
  examples: 1500
  trials: 100
  prompt: completion
  path: null
corpus: null
model:
  layers: 4
  heads: 4
  width: 64
  mlp_ratio: 2
  rope_base: 100.0
  max_positions: 1024
  qk_norm: true
  init_std: 0.06
  lookback_heads: 0
  positions: rope
  block: standard
  decoder: standard
optim:
  lr: 0.007
  muon_lr: 0.01
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  weight_decay: 0.01
  clip: 1.0
  warmup_steps: 100
  schedule: wsd
  decay_steps: 400
train:
  steps: 6000
  lm_steps: 0
  loss_weights:
    trace: 1.0
    answer: 1.0
  batch_size: 32
  batch_tokens: null
  accumulation: 1
  mastery: 0.95
  mixed_every: null
  stop_at: null
  tests: null
  checkpoints: 60
  checkpoint_spacing: linear
  evaluations: 30
  eval_blocks: 10
  track: []
  log_every: 20
  device: auto
  precision: auto
  compile: auto
  threads: 1
wandb:
  mode: disabled
  project: toylab
  entity: null
