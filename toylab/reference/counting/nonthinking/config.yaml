mode: nonthinking
experiment: standard
seed: 101
init_from: null
task:
  name: counting
  window: 96
  min_count: 1
  max_count: 10
  held_out_counts: []
  count_tokens: null
  set_size: 3
  pool_size: 100
  permute: true
  trace: paper
  seed: 21234
  selection_blocks: 20
  evaluation_blocks: 100
  curriculum: mastery
corpus:
  name: shakespeare
  path: null
model:
  layers: 4
  heads: 4
  width: 64
  mlp_ratio: 2
  rope_base: 1000.0
  max_positions: 1024
  qk_norm: true
  init_std: 0.06
  lookback_heads: 0
  positions: rope
  block: standard
  decoder: standard
optim:
  lr: 0.005
  muon_lr: 0.007
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  weight_decay: 0.01
  clip: 1.0
  warmup_steps: 100
  schedule: wsd
  decay_steps: 800
train:
  steps: 16000
  lm_steps: 0
  loss_weights:
    count: 8.0
    marker: 4.0
    structure: 16.0
  batch_size: 12
  batch_tokens: 800
  accumulation: 1
  mastery: 0.6
  mixed_every: 2
  stop_at: null
  tests: null
  checkpoints: 32
  checkpoint_spacing: linear
  evaluations: 16
  eval_blocks: 5
  track:
  - heads
  log_every: 20
  device: auto
  precision: auto
  compile: auto
  threads: 1
wandb:
  mode: disabled
  project: toylab
  entity: null
