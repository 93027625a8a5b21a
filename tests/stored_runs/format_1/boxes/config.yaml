mode: thinking
experiment: smoke
seed: 1234
init_from: null
task:
  name: boxes
  boxes: 3
  objects: 12
  max_objects: 3
  mean_objects: 1.0
  operations: 2
  kinds:
  - put
  - remove
  - move
  shuffled: 0.5
  curriculum: 0.0
  scenarios: []
  seed: 21234
  worlds: 10
  examples: 10
  trials: 10
  prompt: completion
  path: null
corpus: null
model:
  layers: 2
  heads: 2
  width: 8
  mlp_ratio: 1
  rope_base: 1000.0
  max_positions: 1024
  qk_norm: true
  init_std: 0.06
  lookback_heads: 0
optim:
  lr: 0.007
  muon_lr: 0.01
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  weight_decay: 0.01
  clip: 1.0
  warmup_steps: 10
train:
  steps: 24
  lm_steps: 0
  loss_weights:
    trace: 1.0
    answer: 1.0
  batch_size: 16
  accumulation: 1
  checkpoints: 1
  checkpoint_spacing: linear
  evaluations: 1
  eval_blocks: 10
  track: []
  log_every: 10
  device: auto
  precision: auto
  compile: auto
  threads: 1
wandb:
  mode: disabled
  project: toylab
  entity: null
