mode: thinking
experiment: smoke
seed: 1234
init_from: null
task:
  name: counting
  window: 12
  min_count: 1
  max_count: 3
  set_size: 3
  pool_size: 5
  permute: true
  trace: paper
  seed: 21234
  selection_blocks: 5
  evaluation_blocks: 4
  curriculum: 0.0
corpus:
  name: letters
  path: null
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
  lm_steps: 10
  loss_weights:
    count: 8.0
    marker: 8.0
    structure: 16.0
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
