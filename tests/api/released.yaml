# What the manual of commit 8056209 offers, as that commit's own code reported it. Never change an entry.
# Arguments after a '*' are given by keyword. An export without arguments (null) is one that users do not call.
commands: {toylab-train: 'toylab.cli.train:main', toylab-analyze: 'toylab.cli.analyze:main'}
settings:
  train task=boxes experiment=quick:
    seed: 1234
    out: null
    resume: null
    init_from: null
    code: null
    train.steps: 3000
    train.lm_steps: 0
    train.loss_weights.trace: 1
    train.loss_weights.answer: 1
    train.batch_size: 32
    train.accumulation: 1
    train.checkpoints: 10
    train.checkpoint_spacing: linear
    train.evaluations: 10
    train.eval_blocks: 10
    train.track: []
    train.log_every: 20
    train.device: auto
    train.precision: auto
    train.compile: auto
    train.threads: null
    wandb.mode: offline
    wandb.project: toylab
    wandb.entity: null
    mode: thinking
    task.name: boxes
    task.boxes: 4
    task.objects: 20
    task.max_objects: 3
    task.mean_objects: 1
    task.operations: 3
    task.kinds: [put, remove, move]
    task.shuffled: 1
    task.curriculum: 0.2
    task.scenarios: []
    task.seed: 21234
    task.worlds: 2000
    task.examples: 1500
    task.trials: 100
    task.prompt: completion
    task.path: null
    experiment: quick
    model.layers: 4
    model.heads: 4
    model.width: 64
    model.mlp_ratio: 2
    model.rope_base: 1000
    model.max_positions: 1024
    model.qk_norm: true
    model.init_std: 0.06
    model.lookback_heads: 3
    optim.lr: 0.007
    optim.muon_lr: 0.01
    optim.beta1: 0.9
    optim.beta2: 0.95
    optim.eps: 1.0e-08
    optim.weight_decay: 0.01
    optim.clip: 1.0
    optim.warmup_steps: 100
    objective: validation/loss
    train.batch_tokens: null
    train.mastery: 0.6
    train.mixed_every: 2
    train.stop_at: null
    train.tests: null
    model.positions: rope
    model.block: standard
    model.decoder: standard
    optim.schedule: cosine
    optim.decay_steps: 1000
  train task=boxes experiment=smoke:
    seed: 1234
    out: null
    resume: null
    init_from: null
    code: null
    train.steps: 60
    train.lm_steps: 0
    train.loss_weights.trace: 1
    train.loss_weights.answer: 1
    train.batch_size: 16
    train.accumulation: 1
    train.checkpoints: 3
    train.checkpoint_spacing: linear
    train.evaluations: 3
    train.eval_blocks: 10
    train.track: []
    train.log_every: 10
    train.device: auto
    train.precision: auto
    train.compile: auto
    train.threads: null
    wandb.mode: offline
    wandb.project: toylab
    wandb.entity: null
    mode: thinking
    task.name: boxes
    task.boxes: 3
    task.objects: 12
    task.max_objects: 3
    task.mean_objects: 1
    task.operations: 2
    task.kinds: [put, remove, move]
    task.shuffled: 0.5
    task.curriculum: 0
    task.scenarios: []
    task.seed: 21234
    task.worlds: 100
    task.examples: 100
    task.trials: 10
    task.prompt: completion
    task.path: null
    experiment: smoke
    model.layers: 2
    model.heads: 4
    model.width: 32
    model.mlp_ratio: 2
    model.rope_base: 1000
    model.max_positions: 1024
    model.qk_norm: true
    model.init_std: 0.06
    model.lookback_heads: 0
    optim.lr: 0.007
    optim.muon_lr: 0.01
    optim.beta1: 0.9
    optim.beta2: 0.95
    optim.eps: 1.0e-08
    optim.weight_decay: 0.01
    optim.clip: 1.0
    optim.warmup_steps: 10
    objective: validation/loss
    train.batch_tokens: null
    train.mastery: 0.6
    train.mixed_every: 2
    train.stop_at: null
    train.tests: null
    model.positions: rope
    model.block: standard
    model.decoder: standard
    optim.schedule: cosine
    optim.decay_steps: 1000
  train task=boxes experiment=standard:
    seed: 1234
    out: null
    resume: null
    init_from: null
    code: null
    objective: validation/loss
    train.steps: 6000
    train.lm_steps: 0
    train.loss_weights.trace: 1
    train.loss_weights.answer: 1
    train.batch_size: 32
    train.batch_tokens: null
    train.accumulation: 1
    train.mastery: 0.95
    train.mixed_every: null
    train.stop_at: null
    train.tests: null
    train.checkpoints: 60
    train.checkpoint_spacing: linear
    train.evaluations: 30
    train.eval_blocks: 10
    train.track: []
    train.log_every: 20
    train.device: auto
    train.precision: auto
    train.compile: auto
    train.threads: null
    wandb.mode: offline
    wandb.project: toylab
    wandb.entity: null
    mode: thinking
    task.name: boxes
    task.boxes: 4
    task.objects: 20
    task.max_objects: 3
    task.mean_objects: 2
    task.operations: 3
    task.kinds: [put, remove, move]
    task.shuffled: 1
    task.curriculum: mastery
    task.scenarios: []
    task.seed: 21234
    task.worlds: 2000
    task.examples: 1500
    task.trials: 100
    task.prompt: completion
    task.path: null
    experiment: standard
    model.layers: 4
    model.heads: 4
    model.width: 64
    model.mlp_ratio: 2
    model.rope_base: 100
    model.max_positions: 1024
    model.qk_norm: true
    model.init_std: 0.06
    model.lookback_heads: 0
    model.positions: rope
    model.block: standard
    model.decoder: standard
    optim.lr: 0.007
    optim.muon_lr: 0.01
    optim.beta1: 0.9
    optim.beta2: 0.95
    optim.eps: 1.0e-08
    optim.weight_decay: 0.01
    optim.clip: 1.0
    optim.warmup_steps: 100
    optim.schedule: wsd
    optim.decay_steps: 400
  train task=counting experiment=laptop:
    seed: 1234
    out: null
    resume: null
    init_from: null
    code: null
    train.steps: 9000
    train.lm_steps: 0
    train.loss_weights.count: 8
    train.loss_weights.marker: 4
    train.loss_weights.structure: 16
    train.batch_size: 16
    train.accumulation: 1
    train.checkpoints: 10
    train.checkpoint_spacing: linear
    train.evaluations: 10
    train.eval_blocks: 10
    train.track: [heads, geometry]
    train.log_every: 20
    train.device: auto
    train.precision: auto
    train.compile: auto
    train.threads: null
    wandb.mode: offline
    wandb.project: toylab
    wandb.entity: null
    mode: thinking
    task.name: counting
    task.window: 96
    task.min_count: 1
    task.max_count: 10
    task.set_size: 3
    task.pool_size: 100
    task.permute: true
    task.trace: paper
    task.seed: 21234
    task.selection_blocks: 20
    task.evaluation_blocks: 100
    task.curriculum: 0.1
    experiment: laptop
    corpus.name: letters
    corpus.path: null
    model.layers: 4
    model.heads: 3
    model.width: 96
    model.mlp_ratio: 2
    model.rope_base: 1000
    model.max_positions: 1024
    model.qk_norm: true
    model.init_std: 0.06
    model.lookback_heads: 3
    optim.lr: 0.005
    optim.muon_lr: 0.007
    optim.beta1: 0.9
    optim.beta2: 0.95
    optim.eps: 1.0e-08
    optim.weight_decay: 0.01
    optim.clip: 1.0
    optim.warmup_steps: 100
    objective: validation/loss
    train.batch_tokens: null
    train.mastery: 0.6
    train.mixed_every: 2
    train.stop_at: null
    train.tests: null
    task.held_out_counts: []
    task.count_tokens: null
    model.positions: rope
    model.block: standard
    model.decoder: standard
    optim.schedule: cosine
    optim.decay_steps: 1000
  train task=counting experiment=long:
    seed: 1234
    out: null
    resume: null
    init_from: null
    code: null
    objective: validation/loss
    train.steps: 16000
    train.lm_steps: 0
    train.loss_weights.count: 8
    train.loss_weights.marker: 4
    train.loss_weights.structure: 16
    train.batch_size: 12
    train.batch_tokens: 800
    train.accumulation: 1
    train.mastery: 0.6
    train.mixed_every: 2
    train.stop_at: null
    train.tests: null
    train.checkpoints: 32
    train.checkpoint_spacing: linear
    train.evaluations: 16
    train.eval_blocks: 5
    train.track: [heads]
    train.log_every: 20
    train.device: auto
    train.precision: auto
    train.compile: auto
    train.threads: null
    wandb.mode: offline
    wandb.project: toylab
    wandb.entity: null
    mode: thinking
    task.name: counting
    task.window: 256
    task.min_count: 1
    task.max_count: 10
    task.held_out_counts: []
    task.count_tokens: null
    task.set_size: 3
    task.pool_size: 100
    task.permute: true
    task.trace: paper
    task.seed: 21234
    task.selection_blocks: 20
    task.evaluation_blocks: 100
    task.curriculum: mastery
    experiment: long
    corpus.name: letters
    corpus.path: null
    model.layers: 4
    model.heads: 4
    model.width: 64
    model.mlp_ratio: 2
    model.rope_base: 1000
    model.max_positions: 1024
    model.qk_norm: true
    model.init_std: 0.06
    model.lookback_heads: 0
    model.positions: rope
    model.block: standard
    model.decoder: standard
    optim.lr: 0.005
    optim.muon_lr: 0.007
    optim.beta1: 0.9
    optim.beta2: 0.95
    optim.eps: 1.0e-08
    optim.weight_decay: 0.01
    optim.clip: 1.0
    optim.warmup_steps: 100
    optim.schedule: wsd
    optim.decay_steps: 2000
  train task=counting experiment=paper:
    seed: 1234
    out: null
    resume: null
    init_from: null
    code: null
    train.steps: 10000
    train.lm_steps: 1500
    train.loss_weights.count: 8
    train.loss_weights.marker: 8
    train.loss_weights.structure: 16
    train.batch_size: 128
    train.accumulation: 1
    train.checkpoints: 100
    train.checkpoint_spacing: linear
    train.evaluations: 20
    train.eval_blocks: 10
    train.track: [heads, geometry]
    train.log_every: 10
    train.device: auto
    train.precision: auto
    train.compile: auto
    train.threads: null
    wandb.mode: offline
    wandb.project: toylab
    wandb.entity: null
    mode: thinking
    task.name: counting
    task.window: 256
    task.min_count: 1
    task.max_count: 10
    task.set_size: 3
    task.pool_size: 100
    task.permute: true
    task.trace: paper
    task.seed: 21234
    task.selection_blocks: 20
    task.evaluation_blocks: 10
    task.curriculum: 0
    experiment: paper
    corpus.name: shakespeare
    corpus.path: null
    model.layers: 4
    model.heads: 8
    model.width: 512
    model.mlp_ratio: 4
    model.rope_base: 10000
    model.max_positions: 384
    model.qk_norm: false
    model.init_std: 0.02
    model.lookback_heads: 0
    optim.lr: 0.0003
    optim.muon_lr: null
    optim.beta1: 0.9
    optim.beta2: 0.999
    optim.eps: 1.0e-08
    optim.weight_decay: 0.01
    optim.clip: 1.0
    optim.warmup_steps: 500
    objective: validation/loss
    train.batch_tokens: null
    train.mastery: 0.6
    train.mixed_every: 2
    train.stop_at: null
    train.tests: null
    task.held_out_counts: []
    task.count_tokens: null
    model.positions: rope
    model.block: standard
    model.decoder: standard
    optim.schedule: cosine
    optim.decay_steps: 1000
  train task=counting experiment=quick:
    seed: 1234
    out: null
    resume: null
    init_from: null
    code: null
    train.steps: 7000
    train.lm_steps: 0
    train.loss_weights.count: 8
    train.loss_weights.marker: 4
    train.loss_weights.structure: 16
    train.batch_size: 16
    train.accumulation: 1
    train.checkpoints: 10
    train.checkpoint_spacing: linear
    train.evaluations: 10
    train.eval_blocks: 10
    train.track: [heads, geometry]
    train.log_every: 20
    train.device: auto
    train.precision: auto
    train.compile: auto
    train.threads: null
    wandb.mode: offline
    wandb.project: toylab
    wandb.entity: null
    mode: thinking
    task.name: counting
    task.window: 96
    task.min_count: 1
    task.max_count: 10
    task.set_size: 3
    task.pool_size: 100
    task.permute: true
    task.trace: paper
    task.seed: 21234
    task.selection_blocks: 20
    task.evaluation_blocks: 100
    task.curriculum: 0.15
    experiment: quick
    corpus.name: letters
    corpus.path: null
    model.layers: 3
    model.heads: 3
    model.width: 96
    model.mlp_ratio: 2
    model.rope_base: 1000
    model.max_positions: 1024
    model.qk_norm: true
    model.init_std: 0.06
    model.lookback_heads: 0
    optim.lr: 0.005
    optim.muon_lr: 0.007
    optim.beta1: 0.9
    optim.beta2: 0.95
    optim.eps: 1.0e-08
    optim.weight_decay: 0.01
    optim.clip: 1.0
    optim.warmup_steps: 100
    objective: validation/loss
    train.batch_tokens: null
    train.mastery: 0.6
    train.mixed_every: 2
    train.stop_at: null
    train.tests: null
    task.held_out_counts: []
    task.count_tokens: null
    model.positions: rope
    model.block: standard
    model.decoder: standard
    optim.schedule: cosine
    optim.decay_steps: 1000
  train task=counting experiment=smoke:
    seed: 1234
    out: null
    resume: null
    init_from: null
    code: null
    train.steps: 60
    train.lm_steps: 10
    train.loss_weights.count: 8
    train.loss_weights.marker: 8
    train.loss_weights.structure: 16
    train.batch_size: 16
    train.accumulation: 1
    train.checkpoints: 6
    train.checkpoint_spacing: linear
    train.evaluations: 3
    train.eval_blocks: 10
    train.track: [heads, geometry]
    train.log_every: 10
    train.device: auto
    train.precision: auto
    train.compile: auto
    train.threads: null
    wandb.mode: offline
    wandb.project: toylab
    wandb.entity: null
    mode: thinking
    task.name: counting
    task.window: 24
    task.min_count: 1
    task.max_count: 5
    task.set_size: 3
    task.pool_size: 20
    task.permute: true
    task.trace: paper
    task.seed: 21234
    task.selection_blocks: 10
    task.evaluation_blocks: 10
    task.curriculum: 0
    experiment: smoke
    corpus.name: letters
    corpus.path: null
    model.layers: 2
    model.heads: 4
    model.width: 32
    model.mlp_ratio: 2
    model.rope_base: 1000
    model.max_positions: 1024
    model.qk_norm: true
    model.init_std: 0.06
    model.lookback_heads: 0
    optim.lr: 0.007
    optim.muon_lr: 0.01
    optim.beta1: 0.9
    optim.beta2: 0.95
    optim.eps: 1.0e-08
    optim.weight_decay: 0.01
    optim.clip: 1.0
    optim.warmup_steps: 10
    objective: validation/loss
    train.batch_tokens: null
    train.mastery: 0.6
    train.mixed_every: 2
    train.stop_at: null
    train.tests: null
    task.held_out_counts: []
    task.count_tokens: null
    model.positions: rope
    model.block: standard
    model.decoder: standard
    optim.schedule: cosine
    optim.decay_steps: 1000
  train task=counting experiment=standard:
    seed: 1234
    out: null
    resume: null
    init_from: null
    code: null
    objective: validation/loss
    train.steps: 16000
    train.lm_steps: 0
    train.loss_weights.count: 8
    train.loss_weights.marker: 4
    train.loss_weights.structure: 16
    train.batch_size: 12
    train.batch_tokens: 800
    train.accumulation: 1
    train.mastery: 0.6
    train.mixed_every: 2
    train.stop_at: null
    train.tests: null
    train.checkpoints: 32
    train.checkpoint_spacing: linear
    train.evaluations: 16
    train.eval_blocks: 5
    train.track: [heads]
    train.log_every: 20
    train.device: auto
    train.precision: auto
    train.compile: auto
    train.threads: null
    wandb.mode: offline
    wandb.project: toylab
    wandb.entity: null
    mode: thinking
    task.name: counting
    task.window: 96
    task.min_count: 1
    task.max_count: 10
    task.held_out_counts: []
    task.count_tokens: null
    task.set_size: 3
    task.pool_size: 100
    task.permute: true
    task.trace: paper
    task.seed: 21234
    task.selection_blocks: 20
    task.evaluation_blocks: 100
    task.curriculum: mastery
    experiment: standard
    corpus.name: letters
    corpus.path: null
    model.layers: 4
    model.heads: 4
    model.width: 64
    model.mlp_ratio: 2
    model.rope_base: 1000
    model.max_positions: 1024
    model.qk_norm: true
    model.init_std: 0.06
    model.lookback_heads: 0
    model.positions: rope
    model.block: standard
    model.decoder: standard
    optim.lr: 0.005
    optim.muon_lr: 0.007
    optim.beta1: 0.9
    optim.beta2: 0.95
    optim.eps: 1.0e-08
    optim.weight_decay: 0.01
    optim.clip: 1.0
    optim.warmup_steps: 100
    optim.schedule: wsd
    optim.decay_steps: 800
  train task=hops experiment=quick:
    seed: 1234
    out: null
    resume: null
    init_from: null
    code: null
    train.steps: 1500
    train.lm_steps: 0
    train.loss_weights.trace: 1
    train.loss_weights.answer: 1
    train.batch_size: 32
    train.accumulation: 1
    train.checkpoints: 10
    train.checkpoint_spacing: linear
    train.evaluations: 10
    train.eval_blocks: 10
    train.track: []
    train.log_every: 10
    train.device: auto
    train.precision: auto
    train.compile: auto
    train.threads: null
    wandb.mode: offline
    wandb.project: toylab
    wandb.entity: null
    mode: thinking
    task.name: hops
    task.seed: 21234
    task.examples: 1000
    task.symbols: 8
    task.hops: 3
    experiment: quick
    model.layers: 3
    model.heads: 3
    model.width: 96
    model.mlp_ratio: 2
    model.rope_base: 1000
    model.max_positions: 1024
    model.qk_norm: true
    model.init_std: 0.06
    model.lookback_heads: 0
    optim.lr: 0.005
    optim.muon_lr: 0.007
    optim.beta1: 0.9
    optim.beta2: 0.95
    optim.eps: 1.0e-08
    optim.weight_decay: 0.01
    optim.clip: 1.0
    optim.warmup_steps: 100
    objective: validation/loss
    train.batch_tokens: null
    train.mastery: 0.6
    train.mixed_every: 2
    train.stop_at: null
    train.tests: null
    task.training_examples: null
    model.positions: rope
    model.block: standard
    model.decoder: standard
    optim.schedule: cosine
    optim.decay_steps: 1000
  train task=hops experiment=smoke:
    seed: 1234
    out: null
    resume: null
    init_from: null
    code: null
    train.steps: 60
    train.lm_steps: 0
    train.loss_weights.trace: 1
    train.loss_weights.answer: 1
    train.batch_size: 16
    train.accumulation: 1
    train.checkpoints: 3
    train.checkpoint_spacing: linear
    train.evaluations: 3
    train.eval_blocks: 10
    train.track: []
    train.log_every: 10
    train.device: auto
    train.precision: auto
    train.compile: auto
    train.threads: null
    wandb.mode: offline
    wandb.project: toylab
    wandb.entity: null
    mode: thinking
    task.name: hops
    task.seed: 21234
    task.examples: 1000
    task.symbols: 8
    task.hops: 3
    experiment: smoke
    model.layers: 2
    model.heads: 4
    model.width: 32
    model.mlp_ratio: 2
    model.rope_base: 1000
    model.max_positions: 1024
    model.qk_norm: true
    model.init_std: 0.06
    model.lookback_heads: 0
    optim.lr: 0.007
    optim.muon_lr: 0.01
    optim.beta1: 0.9
    optim.beta2: 0.95
    optim.eps: 1.0e-08
    optim.weight_decay: 0.01
    optim.clip: 1.0
    optim.warmup_steps: 10
    objective: validation/loss
    train.batch_tokens: null
    train.mastery: 0.6
    train.mixed_every: 2
    train.stop_at: null
    train.tests: null
    task.training_examples: null
    model.positions: rope
    model.block: standard
    model.decoder: standard
    optim.schedule: cosine
    optim.decay_steps: 1000
  train task=hops experiment=standard:
    seed: 1234
    out: null
    resume: null
    init_from: null
    code: null
    objective: validation/loss
    train.steps: 1500
    train.lm_steps: 0
    train.loss_weights.trace: 1
    train.loss_weights.answer: 1
    train.batch_size: 32
    train.batch_tokens: null
    train.accumulation: 1
    train.mastery: 0.6
    train.mixed_every: 2
    train.stop_at: null
    train.tests: null
    train.checkpoints: 10
    train.checkpoint_spacing: linear
    train.evaluations: 10
    train.eval_blocks: 10
    train.track: []
    train.log_every: 10
    train.device: auto
    train.precision: auto
    train.compile: auto
    train.threads: null
    wandb.mode: offline
    wandb.project: toylab
    wandb.entity: null
    mode: thinking
    task.name: hops
    task.seed: 21234
    task.examples: 1000
    task.training_examples: null
    task.symbols: 8
    task.hops: 3
    experiment: standard
    model.layers: 3
    model.heads: 3
    model.width: 96
    model.mlp_ratio: 2
    model.rope_base: 1000
    model.max_positions: 1024
    model.qk_norm: true
    model.init_std: 0.06
    model.lookback_heads: 0
    model.positions: rope
    model.block: standard
    model.decoder: standard
    optim.lr: 0.005
    optim.muon_lr: 0.007
    optim.beta1: 0.9
    optim.beta2: 0.95
    optim.eps: 1.0e-08
    optim.weight_decay: 0.01
    optim.clip: 1.0
    optim.warmup_steps: 100
    optim.schedule: cosine
    optim.decay_steps: 1000
  train: {experiment: standard, task.name: counting, mode: thinking}
  train experiment=quick corpus=letters: {corpus.name: letters, corpus.path: null}
  train experiment=quick corpus=shakespeare: {corpus.name: shakespeare, corpus.path: null}
  train experiment=quick mode=nonthinking: {mode: nonthinking}
  train experiment=quick model=boxes: {model.layers: 4, model.heads: 4, model.width: 64, model.mlp_ratio: 2, model.rope_base: 1000,
    model.max_positions: 1024, model.qk_norm: true, model.init_std: 0.06, model.lookback_heads: 3, model.positions: rope,
    model.block: standard, model.decoder: standard}
  train experiment=quick model=laptop: {model.layers: 4, model.heads: 3, model.width: 96, model.mlp_ratio: 2, model.rope_base: 1000,
    model.max_positions: 1024, model.qk_norm: true, model.init_std: 0.06, model.lookback_heads: 3, model.positions: rope,
    model.block: standard, model.decoder: standard}
  train experiment=quick model=paper: {model.layers: 4, model.heads: 8, model.width: 512, model.mlp_ratio: 4, model.rope_base: 10000,
    model.max_positions: 384, model.qk_norm: false, model.init_std: 0.02, model.lookback_heads: 0, model.positions: rope,
    model.block: standard, model.decoder: standard}
  train experiment=quick model=quick: {model.layers: 3, model.heads: 3, model.width: 96, model.mlp_ratio: 2, model.rope_base: 1000,
    model.max_positions: 1024, model.qk_norm: true, model.init_std: 0.06, model.lookback_heads: 0, model.positions: rope,
    model.block: standard, model.decoder: standard}
  train experiment=quick model=smoke: {model.layers: 2, model.heads: 4, model.width: 32, model.mlp_ratio: 2, model.rope_base: 1000,
    model.max_positions: 1024, model.qk_norm: true, model.init_std: 0.06, model.lookback_heads: 0, model.positions: rope,
    model.block: standard, model.decoder: standard}
  train experiment=quick model=standard: {model.layers: 4, model.heads: 4, model.width: 64, model.mlp_ratio: 2, model.rope_base: 1000,
    model.max_positions: 1024, model.qk_norm: true, model.init_std: 0.06, model.lookback_heads: 0, model.positions: rope,
    model.block: standard, model.decoder: standard}
  train experiment=quick optim=boxes: {optim.lr: 0.007, optim.muon_lr: 0.01, optim.beta1: 0.9, optim.beta2: 0.95, optim.eps: 1.0e-08,
    optim.weight_decay: 0.01, optim.clip: 1.0, optim.warmup_steps: 100, optim.schedule: cosine, optim.decay_steps: 1000}
  train experiment=quick optim=paper: {optim.lr: 0.0003, optim.muon_lr: null, optim.beta1: 0.9, optim.beta2: 0.999, optim.eps: 1.0e-08,
    optim.weight_decay: 0.01, optim.clip: 1.0, optim.warmup_steps: 500, optim.schedule: cosine, optim.decay_steps: 1000}
  train experiment=quick optim=quick: {optim.lr: 0.005, optim.muon_lr: 0.007, optim.beta1: 0.9, optim.beta2: 0.95, optim.eps: 1.0e-08,
    optim.weight_decay: 0.01, optim.clip: 1.0, optim.warmup_steps: 100, optim.schedule: cosine, optim.decay_steps: 1000}
  train experiment=quick optim=smoke: {optim.lr: 0.007, optim.muon_lr: 0.01, optim.beta1: 0.9, optim.beta2: 0.95, optim.eps: 1.0e-08,
    optim.weight_decay: 0.01, optim.clip: 1.0, optim.warmup_steps: 10, optim.schedule: cosine, optim.decay_steps: 1000}
  train experiment=quick optim=standard: {optim.lr: 0.005, optim.muon_lr: 0.007, optim.beta1: 0.9, optim.beta2: 0.95, optim.eps: 1.0e-08,
    optim.weight_decay: 0.01, optim.clip: 1.0, optim.warmup_steps: 100, optim.schedule: wsd, optim.decay_steps: 800}
  analyze:
    out: null
    device: auto
    code: null
    study.blocks: 30
    study.controls: 10
    study.heads: null
    study.layers: null
    study.windows: null
    study.over: null
    study.dynamics_blocks: 10
    study.path_score: relative
    study.sparsity: 0.05
    study.name: all
    run: null
    step: null
    group_by: null
    export: null
    trace: own
    hf.name: null
    hf.revision: null
    hf.dtype: auto
    hf.device_map: null
    hf.quantize: null
    hf.yarn: null
    hf.max_positions: null
    hf.memory_mb: 4096
    hf.chat: true
    hf.reference_tokenizer: null
    hf.thinking.name: null
    hf.thinking.system: null
    hf.thinking.off_system: null
    hf.thinking.prompted: false
    hf.thinking.temperature: 0
    hf.thinking.top_k: null
    hf.thinking.top_p: 1
    hf.url: null
    hf.concurrency: 8
    hf.retries: 5
    hf.timeout: 600
    task.name: needles
    task.haystack: null
    task.lengths: [1000]
    task.counts: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
    task.seeds: 30
    task.question: count
    task.domain: city
    task.cue: true
    task.found: false
    task.max_tokens: null
    mode: nonthinking
    study.labels: null
    study.spans: null
    study.pairs: 100
    test_on: null
    plot: null
    wandb.mode: disabled
    wandb.project: null
    wandb.entity: null
    hf.served_name: null
    hf.checkpoints: []
    task.selection_seeds: null
  analyze hf=codellama-13b: {hf.name: codellama/CodeLlama-13b-hf, hf.chat: false}
  analyze hf=gemma2-2b: {hf.name: google/gemma-2-2b, hf.chat: false}
  analyze hf=gemma4-12b: {hf.name: google/gemma-4-12B-it, hf.reference_tokenizer: Qwen/Qwen3-8B, hf.thinking.temperature: 1.0,
    hf.thinking.top_k: 64, hf.thinking.top_p: 0.95}
  analyze hf=gemma4-26b-a4b: {hf.name: google/gemma-4-26B-A4B-it, hf.reference_tokenizer: Qwen/Qwen3-8B, hf.thinking.temperature: 1.0,
    hf.thinking.top_k: 64, hf.thinking.top_p: 0.95}
  analyze hf=gemma4-31b: {hf.name: google/gemma-4-31B-it, hf.reference_tokenizer: Qwen/Qwen3-8B, hf.thinking.temperature: 1.0,
    hf.thinking.top_k: 64, hf.thinking.top_p: 0.95}
  analyze hf=gemma4-e4b: {hf.name: google/gemma-4-E4B-it, hf.reference_tokenizer: Qwen/Qwen3-8B, hf.thinking.temperature: 1.0,
    hf.thinking.top_k: 64, hf.thinking.top_p: 0.95}
  analyze hf=glm4-9b: {hf.name: zai-org/GLM-4-9B-0414, hf.reference_tokenizer: Qwen/Qwen3-8B, hf.thinking.name: zai-org/GLM-Z1-9B-0414,
    hf.thinking.temperature: 0.6, hf.thinking.top_k: 40, hf.thinking.top_p: 0.95}
  analyze hf=gpt2: {hf.name: openai-community/gpt2, hf.chat: false}
  analyze hf=ministral3-8b: {hf.name: mistralai/Ministral-3-8B-Instruct-2512, hf.reference_tokenizer: Qwen/Qwen3-8B, hf.thinking.name: mistralai/Ministral-3-8B-Reasoning-2512,
    hf.thinking.temperature: 0.7, hf.thinking.top_p: 0.95}
  analyze hf=nemotron-9b: {hf.name: nvidia/NVIDIA-Nemotron-Nano-9B-v2, hf.reference_tokenizer: Qwen/Qwen3-8B, hf.thinking.system: /think,
    hf.thinking.off_system: /no_think, hf.thinking.temperature: 0.6, hf.thinking.top_p: 0.95}
  analyze hf=nemotron3-4b: {hf.name: nvidia/NVIDIA-Nemotron-3-Nano-4B-BF16, hf.reference_tokenizer: Qwen/Qwen3-8B, hf.thinking.temperature: 1.0,
    hf.thinking.top_p: 0.95}
  analyze hf=pythia-1.4b: {hf.name: EleutherAI/pythia-1.4b, hf.dtype: float32, hf.chat: false}
  analyze hf=pythia-160m: {hf.name: EleutherAI/pythia-160m, hf.dtype: float32, hf.chat: false}
  analyze hf=pythia-1b: {hf.name: EleutherAI/pythia-1b, hf.dtype: float32, hf.chat: false}
  analyze hf=pythia-2.8b: {hf.name: EleutherAI/pythia-2.8b, hf.dtype: float32, hf.chat: false}
  analyze hf=pythia-410m: {hf.name: EleutherAI/pythia-410m, hf.dtype: float32, hf.chat: false}
  analyze hf=pythia-70m: {hf.name: EleutherAI/pythia-70m, hf.dtype: float32, hf.chat: false}
  analyze hf=qwen3-14b: {hf.name: Qwen/Qwen3-14B, hf.reference_tokenizer: Qwen/Qwen3-8B, hf.thinking.temperature: 0.6, hf.thinking.top_k: 20,
    hf.thinking.top_p: 0.95}
  analyze hf=qwen3-32b: {hf.name: Qwen/Qwen3-32B, hf.reference_tokenizer: Qwen/Qwen3-8B, hf.thinking.temperature: 0.6, hf.thinking.top_k: 20,
    hf.thinking.top_p: 0.95}
  analyze hf=qwen3-4b: {hf.name: Qwen/Qwen3-4B, hf.reference_tokenizer: Qwen/Qwen3-8B, hf.thinking.temperature: 0.6, hf.thinking.top_k: 20,
    hf.thinking.top_p: 0.95}
  analyze hf=qwen3-8b: {hf.name: Qwen/Qwen3-8B, hf.reference_tokenizer: Qwen/Qwen3-8B, hf.thinking.temperature: 0.6, hf.thinking.top_k: 20,
    hf.thinking.top_p: 0.95}
  analyze hf=smollm2: {hf.name: HuggingFaceTB/SmolLM2-135M-Instruct, hf.thinking.prompted: true}
  analyze hf=smollm2-1.7b: {hf.name: HuggingFaceTB/SmolLM2-1.7B-Instruct, hf.thinking.prompted: true}
  analyze hf=smollm2-360m: {hf.name: HuggingFaceTB/SmolLM2-360M-Instruct, hf.thinking.prompted: true}
  analyze mode=bullet: {mode: bullet}
  analyze mode=thinking: {mode: thinking}
  analyze task=boxes:
    task.name: boxes
    task.boxes: 7
    task.objects: 100
    task.max_objects: 3
    task.mean_objects: 1
    task.operations: 12
    task.kinds: [put, remove, move]
    task.shuffled: 0
    task.curriculum: 0
    task.scenarios: []
    task.seed: 21234
    task.worlds: 5000
    task.examples: 5000
    task.trials: 100
    task.prompt: completion
    task.path: null
studies:
  counting: [learning, behavior, heads, geometry, ablation, sources, transplant, restoration, steering, removal, serial, dynamics,
    discovery, probes, patching]
  needles: [learning, behavior, laws, heads, geometry, ablation, sources, transplant, restoration, steering, removal, serial,
    transfer, dynamics, discovery, probes, patching]
  boxes: [learning, behavior, state_probes, tag_probes, circuit, subspace, rank_shift, erase, failures, dynamics, put_shift,
    erase_variants, erase_along, remove_patching, heads, ablation, sources, discovery, probes, patching]
claims:
  counting: [Thinking counts better than Non-thinking, Thinking counts reliably, Non-thinking develops broad retrieval, Broad
      retrieval is shallow, Thinking develops targeted retrieval, Targeted retrieval is deep, Thinking develops successor-like
      attention, The final count is easier to decode with Thinking, Thinking separates the final count better than the running
      index, Broad heads matter to the answer, Targeted heads matter to the next needle, The successor-like head matters to
      the count, The next needle is read from the prompt, The next needle depends on the trace, The answer is read from the
      trace, The answer does not need the prompt's needles, A counter state steers the trace, It does so beyond a random push,
    'A late answer state carries the answer, with Thinking', 'A late answer state carries the answer, without Thinking', Successor-like
      attention comes before targeted retrieval, The count is decodable before it can be generated, Running-index decoding
      falls late in training, Non-thinking is unreliable at large counts, Thinking's lead grows with the count, 'After a trace,
      the answer query holds the count', Needle states encode the running index, Trace items hold the running index more compactly
      than needles do, 'Without a trace, larger counts are harder to tell apart', That is mainly because their means close
      in, Progress moves without content, A forward transplant steers the step after too, Shallow needle states restore the
      count, Deep needle states restore less, A push on the last needle does not steer the answer, The answer needs the count's
      subspace, 'Needles, retrieval and answer lie on one pathway']
  boxes: [Operations on a box make it harder to track, The first token is right more often than the whole answer, The last
      token holds the queried box's state, It does not hold the state of all boxes, An operation's box does not hold that
      box's state, No layer holds the prior state better than the final one, An object's token carries its tag, A box's token
      carries the tag, The box's tag fades in later operations, Tags do not accumulate across phrases, Four groups of heads
      fetch a described object, Four groups of heads fetch a put object, The two circuits share more of A and B than of C
      and D, The last token carries the object's place in the story, The subspace of a described object's place serves a put
      one, The subspace of a put object's place serves a described one, REMOVE suppresses its object in the queried box, It
      does so when another box is queried, 'Without the remove tag on its token, a removed object returns', So does an object
      that was moved out, The remove tag on the box's token is idle, 'Without the exist tag on the box''s token, a put object
      is lost', A REMOVE from the wrong box loses the object, Removing one of two namesakes loses the other, An object that
      is removed and put back is lost, Nulling the remove tag repairs the first, Nulling the remove tag repairs the second]
  needles: [Thinking counts better than Non-thinking, Non-thinking is unreliable at large counts, Thinking's lead grows with
      the count, Thinking worsens in longer passages, Non-thinking retrieves broadly, Thinking retrieves one needle at a time,
    Needle states encode the running index, Trace items hold the running index more compactly than needles do, 'Without a
      trace, larger counts are harder to tell apart', That is mainly because their means close in, Broad heads matter to the
      answer, Targeted heads matter to the next needle, Targeted heads matter to the count, The answer is read from the trace,
    The answer does not need the prompt's needles, A counter state steers the trace, It does so beyond a random push, A forward
      transplant steers the step after too, 'A late answer state carries the answer, with Thinking', 'A late answer state
      carries the answer, without Thinking', Shallow needle states restore the count, Deep needle states restore less, A push
      on the last needle does not steer the answer, The answer needs the count's subspace, 'Needles, retrieval and answer
      lie on one pathway', Thinking's count readout carries over better to other needles, Needle states are laid out alike
      without the cue]
exports:
  toylab.Add: [site, where, layer, value, '*', heads=None, neurons=None, keys=None]
  toylab.Attention: [layer, config]
  toylab.Attention.forward: [x, positions, hook]
  toylab.AttentionRule: [scale, window=None, softcap=None, bias=None]
  toylab.AttentionRule.logits: [q, k, view]
  toylab.Block: [layer, config]
  toylab.Block.forward: [x, positions, hook]
  toylab.Circuit: null
  toylab.Circuit.test: [subject, clean, corrupted, right, wrong]
  toylab.Contrast: [name, description, spans, pairs]
  toylab.CustomTask: [name='', seed=21234, examples=1000, '*', training_examples=None]
  toylab.CustomTask.as_text: [problem]
  toylab.CustomTask.corrupted: [problem, rng]
  toylab.CustomTask.fixed_splits: [rng]
  toylab.CustomTask.judge: [problem, answer]
  toylab.CustomTask.judge_text: [problem, answer]
  toylab.CustomTask.sample: [rng]
  toylab.CustomTask.split_of: [problem]
  toylab.CustomTask.tokens: []
  toylab.Decoder: [config, vocabulary_size, untied, seed=0]
  toylab.Decoder.embed: [tokens, positions, hook]
  toylab.Decoder.forward: [tokens, '*', positions=None, keep_from=0, hook=None]
  toylab.Decoder.unembed: [x]
  toylab.Decoding: [max_tokens, stop=frozenset(), force=None, 'sampling=Sampling(temperature=0.0, top_k=None, top_p=1.0, seed=0)']
  toylab.EVERYWHERE: null
  toylab.Edit: [site, where, layer, value, '*', heads=None, neurons=None, keys=None]
  toylab.Edit.combine: [old, value]
  toylab.Example: [tokens, prompt_length, spans, labels, group, '*', spell=None]
  toylab.Example.ends: [name]
  toylab.Example.outside: [name, '*excluded']
  toylab.Example.positions: [name]
  toylab.Example.prompt: []
  toylab.Example.through: [position]
  toylab.Head: [layer, head]
  toylab.Hook: []
  toylab.Hook.attend: [layer, q, k, v, rule]
  toylab.Hook.visit: [site, layer, activation]
  toylab.MLP: [layer, config]
  toylab.MLP.forward: [x, hook]
  toylab.ModelSettings: [layers=4, heads=8, width=512, mlp_ratio=4, rope_base=10000.0, max_positions=384, qk_norm=False, init_std=0.02,
    lookback_heads=0, positions='rope', block='standard', decoder='standard']
  toylab.Onward: [start, after=None]
  toylab.Problem: [prompt, answer, trace=(), needles=(), spans=<factory>, labels=<factory>]
  toylab.Read: [site, where, layer=0, '*', onto=None]
  toylab.Remove: [site, where, layer, value, basis, instead=None, '*', heads=None, neurons=None, keys=None]
  toylab.Replace: [site, where, layer, value, '*', heads=None, neurons=None, keys=None]
  toylab.Run: null
  toylab.Run.example: [text, spans=None, output='', '*', solved=False]
  toylab.Run.generate: [prompt, max_tokens=None, edits=()]
  toylab.Run.spell: [tokens]
  toylab.Run.task_with: ['**changes']
  toylab.Sampling: [temperature=0.0, top_k=None, top_p=1.0, seed=0]
  toylab.Score: [correct, answer, exact_trace=None, errors=<factory>]
  toylab.Span: null
  toylab.Subject: null
  toylab.Subject.chunks: [count, numbers]
  toylab.Subject.generate: [examples, decoding, edits=(), '*', task=None]
  toylab.Subject.generate_each: [examples, decoding, conditions, '*', task=None]
  toylab.Subject.read_all: [examples, edits=(), sites=None, where='*']
  toylab.Subject.run: [examples, reads, edits=()]
  toylab.Subject.run_each: [examples, reads, conditions]
  toylab.Subject.score_each: [examples, continuations, conditions]
  toylab.Subject.unembed: [states]
  toylab.Task: null
  toylab.Task.examples: [split]
  toylab.Task.score: [example, output]
  toylab.Task.spell: [tokens]
  toylab.UserError: null
  toylab.analyze: [run=None, overrides=(), '**settings']
  toylab.attribute_logits: [subject, examples, right, wrong=None]
  toylab.evaluate: [subject, task, examples, edits=()]
  toylab.find_circuit: [subject, clean, corrupted, right, wrong, '*', spans=None, held_out=None, target=0.93, most_nodes=160,
    steps=5, controls=5, least_gap=0.5, seed=0]
  toylab.head_map: [values, quantity='score', chance=0.0]
  toylab.head_scores: [subject, examples, edits=()]
  toylab.head_tables: [subject, head, tokens=None, spell=None, '*', distance=1]
  toylab.knock_out: [heads, where, keys]
  toylab.load_run: [path, step=None, device='auto', '*', mode=None, test_on=None, code=()]
  toylab.logit_lens: [subject, examples, targets=None]
  toylab.patch_heads: [subject, clean, corrupted, right, wrong, '*', where=None, site='z']
  toylab.patch_layers: [subject, clean, corrupted, right, wrong, '*', spans=None, site='resid_post']
  toylab.patch_paths: [subject, clean, corrupted, right, wrong, '*', receivers=None, site='q', where='last']
  toylab.plot_attribution: [table]
  toylab.plot_circuit: [circuit, most_nodes=24, least_effect=0.03]
  toylab.plot_head_tables: [tables]
  toylab.plot_heads: [scores, score]
  toylab.plot_logit_lens: [table]
  toylab.plot_patching: [table]
  toylab.plot_probe: [scores]
  toylab.probe: [subject, fit, held_out, label, span='answer_query', '*', kind='logistic', site='resid_post', layers=None,
    untrained=None]
  toylab.rank_heads: [scores, score]
  toylab.register: [definition]
  toylab.train: [arguments=(), out=None]
  toylab.view_attention: [subject, task, examples, heads=None, queries=None, marked='needle', edits=()]
  toylab.zero_heads: [heads, where]
  pretrained_bridge.Pretrained: null
  pretrained_bridge.Pretrained.example: [text, spans=None, output='']
  pretrained_bridge.Pretrained.generate: [prompt, max_tokens=None, edits=()]
  pretrained_bridge.Pretrained.spell: [tokens]
  pretrained_bridge.Pretrained.task: [name, '**settings']
  pretrained_bridge.Pretrained.token: [text]
  pretrained_bridge.export_run: [run, folder]
  pretrained_bridge.load_pretrained: [name, '*', device='auto', mode='nonthinking', '**hf']
  pretrained_bridge.to_transformer_lens: [run]
attributes:
  Run: [config, decoding, metrics, mode, model, modes, skipped, step, subject, task, test_on, untrained, warnings]
  Subject: [heads, layers, sites, vocabulary_size, width]
  Task: [contrasts, decoding]
  Example: [group, labels, prompt_length, spans, tokens]
  Contrast: [columns, description, name, pairs, spans]
  Score: [answer, correct, errors, exact_trace]
  Decoding: [force, max_tokens, sampling, stop]
  Head: [head, layer]
  Problem: [answer, answer_tokens, labels, needles, prompt, spans, trace]
  Span: [PASSAGE, NEEDLE, TRACE, ITEM, ITEM_QUERY, ITEM_CONTENT, ITEM_SOURCE, ANSWER_QUERY, ANSWER]
  Circuit: [all_nodes, edges, example, faithfulness, heads, kept, nodes, possible_nodes, reason, trials]
  Decoder: [blocks, config]
  Block: [attn, mlp]
  Attention: [rule]
  ModelSettings: [head_dim]
  Pretrained: [name, subject, tokenizer]
sites: [attention, attention_logits, attn_input, attn_out, embed, k, logits, mlp_input, mlp_out, neurons, q, resid_mid, resid_post,
  v, z]
tables:
  counting:
    learning:
      tables:
        learning.csv: [step, evaluated, accuracy, exact_trace, teacher_forced/train_loss, teacher_forced/validation_loss]
      estimates: [measure, step, value, low, high, n, region, detail]
      measures: [accuracy, exact_trace, teacher_forced_loss, steps_to_90]
    behavior:
      tables:
        behavior.csv: [block, count, input, answer, valid, correct, exact_trace, error_missed, error_repeated, error_invented,
          error_miscounted, error_malformed, error_reordered]
        behavior_outputs.jsonl: [block, count, input, answer, valid, correct, exact_trace, error_missed, error_repeated, error_invented,
          error_miscounted, error_malformed, gold, output, error_reordered, prompt]
        behavior_windows.csv: [block, count, input, answer, valid, correct, exact_trace, error_missed, error_repeated, error_invented,
          error_miscounted, error_malformed, window, error_reordered]
      estimates: [measure, value, low, high, n, count, kind, window]
      measures: [accuracy, exact_trace, accuracy_by_count, error, accuracy_by_window, over_constant, fall_with_count]
    heads:
      tables:
        heads.csv: [block, count, input, score, layer, head, value, chance, needles, control, coverage, picks, queries]
        heads_selection.csv: [block, count, input, score, layer, head, value, chance, needles, control, coverage, picks, queries]
        heads_attention.jsonl: [label, tokens, queries, marked, heads, weights, first_query, needles, item_queries, answer_queries,
          best]
        heads_initial.csv: [block, count, input, needles, layer, head, score, value, chance, control, coverage, picks, queries]
        heads_profile.csv: [score, head, query, n, needle, share]
      estimates: [measure, score, head, value, low, high, n, detail, count]
      measures: [score, top_score, chance, over_twice_chance, shallow_minus_deep, control, excess, over_twice_control, coverage,
        coverage_by_count, initial_score, gain_over_initial, first_layer_lead, last_layer_lead, picks, excess_by_count, picks_by_count,
        worst_picks]
    geometry:
      tables:
        geometry.csv: [block, count, input, position, label, target, layer, probe, prediction, shuffled, position_only, untrained]
        geometry_selection.csv: [target, layer, cross_validated, chosen]
        geometry_pca.csv: [block, count, input, position, label, target, layer, pc1, pc2, pc3, explained, means_pc1, means_pc2]
        geometry_noise.csv: [target, layer, label, value, low, high, n]
        geometry_noise_parts.csv: [label, part, value, low, high, n, target, layer]
        geometry_noise_ratio.csv: [part, value, low, high, n, target, layer]
      estimates: [measure, target, layer, value, low, high, n, probe, readout, detail, label, part]
      measures: [cross_validated, by_layer, gain_by_layer, chosen_layer, gain, relative_noise, spread, separation, noise_ratio]
    dynamics:
      tables:
        dynamics.csv: [measure, value, low, high, n, count, kind, study, step, score, head, detail, target, layer, probe,
          readout]
        dynamics_position.csv: [block, count, input, position, label, position_only]
      estimates: [measure, value, low, high, n, count, kind, study, step, score, head, detail, target, layer, probe, readout,
        of]
      measures: [accuracy, exact_trace, accuracy_by_count, error, score, top_score, chance, over_twice_chance, shallow_minus_deep,
        cross_validated, by_layer, chosen_layer, ncc_at_final_layer, lag, over_constant, fall_with_count, control, excess,
        over_twice_control, coverage, coverage_by_count, first_layer_lead, last_layer_lead, picks, excess_by_count, picks_by_count,
        worst_picks, fall_from_peak]
    probes:
      tables:
        probes.csv: [block, input, position, truth, position_only, bag_of_tokens, layer, prediction, untrained, shuffled,
          label, span, kind]
      estimates: [measure, label, span, layer, readout, value, low, high, n, detail]
      measures: [balanced_accuracy, gain]
  boxes:
    learning:
      tables:
        learning.csv: [step, evaluated, accuracy, exact_trace, teacher_forced/train_loss, teacher_forced/validation_loss]
      estimates: [measure, step, value, low, high, n, region, detail]
      measures: [accuracy, exact_trace, teacher_forced_loss, steps_to_90]
    behavior:
      tables:
        behavior.csv: [block, input, operations, local_operations, local_puts, local_removes, local_moves, size, answer, valid,
          correct, exact_trace, error_missed, error_extra, error_malformed, present, claimed, hits, first_token, top_k, logit,
          rank, only, query, error_not_a_list, guess, correct_by_nouns]
        behavior_outputs.jsonl: [block, input, operations, local_operations, local_puts, local_removes, local_moves, size,
          answer, valid, correct, exact_trace, error_missed, error_extra, error_malformed, gold, output, present, claimed,
          hits, first_token, top_k, logit, rank, only, query, error_not_a_list, prompt, guess, correct_by_nouns]
      estimates: [measure, value, low, high, n, kind, operations, label, level]
      measures: [accuracy, precision, recall, first_token, top_k, logit, rank, accuracy_if_not_empty, exact_trace, error,
        accuracy_by_operations, precision_by_operations, recall_by_operations, first_token_by_operations, top_k_by_operations,
        logit_by_operations, rank_by_operations, accuracy_by_kind, precision_by_kind, recall_by_kind, first_token_by_kind,
        top_k_by_kind, logit_by_kind, rank_by_kind, cost_of_operations, first_token_lead, accuracy_by_label, accuracy_by_nouns,
        matched_cost, over_guessing]
    dynamics:
      tables:
        dynamics.csv: [measure, value, low, high, n, kind, operations, study, step, label, level]
      estimates: [measure, value, low, high, n, kind, operations, study, step, label, level]
      measures: [accuracy, precision, recall, accuracy_if_not_empty, exact_trace, error, accuracy_by_operations, precision_by_operations,
        recall_by_operations, accuracy_by_kind, precision_by_kind, recall_by_kind, cost_of_operations, accuracy_by_label,
        accuracy_by_nouns, matched_cost]
files:
  behavior.csv: [run, block, count, input, answer, valid, correct, exact_trace, error_missed, error_repeated, error_invented,
    error_miscounted, error_malformed, error_reordered]
  behavior_by_run.csv: [run, measure, value, low, high, n, count, kind, window]
  behavior_summary.csv: [group, measure, count, kind, window, value, low, high, n, runs, detail]
  behavior_windows.csv: [run, block, count, input, answer, valid, correct, exact_trace, error_missed, error_repeated, error_invented,
    error_miscounted, error_malformed, window, error_reordered]
  claims.csv: [variant, claim, paper, rule, value, low, high, verdict, remark, holds_in, seeds_holding, seeds, share_low,
    share_high, n, study, quantity]
  claims_by_seed.csv: [variant, claim, seed, run, value, low, high, n, verdict, remark]
  runs.csv: [run, group, mode, seed, accuracy, exact_trace]
results:
  evaluate: [block, count, input, answer, valid, correct, exact_trace, error_missed, error_repeated, error_invented, error_miscounted,
    error_malformed, prompt, gold, output]
  head_scores: [block, count, input, score, layer, head, value, chance, needles, control, coverage]
  probe: [layer, measure, readout, value, low, high, n, detail]
  patch_layers: [pair, block, layer, place, change, restored]
  patch_heads: [pair, block, layer, head, change, restored]
  patch_paths: [pair, block, layer, head, change, lost]
  attribute_logits: [example, part, layer, head, logit]
  logit_lens: [example, layer, probability, rank, top]
