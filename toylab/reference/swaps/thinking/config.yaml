mode: thinking
experiment: standard
seed: 101
init_from: null
task:
  name: swaps
  seed: 21234
  examples: 1000
  training_examples: null
  cups: 5
  length: 48
  grows_from: 1
  curriculum: mastery
corpus: null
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
  mixer: attention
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
  decay_steps: 200
train:
  steps: 2000
  lm_steps: 0
  loss_weights:
    trace: 1.0
    answer: 1.0
  batch_size: 16
  batch_tokens: 1200
  accumulation: 1
  mastery: 0.6
  mixed_every: null
  stop_at: null
  tests: null
  checkpoints: 20
  checkpoint_spacing: linear
  evaluations: 4
  eval_blocks: 10
  track: []
  log_every: 20
  device: auto
  precision: auto
  compile: auto
  cuda_graphs: auto
  threads: 1
wandb:
  mode: offline
  project: toylab
  entity: null
