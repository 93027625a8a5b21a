lr: 3.0e-4
muon_lr: null
beta1: 0.9
beta2: 0.999
eps: 1.0e-8
weight_decay: 0.01
clip: 1.0
warmup_steps: 500
