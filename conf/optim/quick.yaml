lr: 0.005
muon_lr: 0.007
beta1: 0.9
beta2: 0.95
eps: 1.0e-8
weight_decay: 0.01
clip: 1.0
warmup_steps: 100
