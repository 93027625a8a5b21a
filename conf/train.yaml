# The values here are the paper's. A preset changes some, and the command line has the last word.
defaults:
  - _self_
  - mode: thinking
  - task: counting
  - experiment: default
  - preset: ${task}_${experiment}
  - choices
  - no_hydra_files

seed: 1234
out: null
resume: null
init_from: null
code: null
objective: validation/loss

train:
  steps: 10000
  lm_steps: 1500
  loss_weights: {}
  batch_size: 128
  batch_tokens: null
  accumulation: 1
  mastery: 0.6
  mixed_every: 2
  stop_at: null
  tests: null
  checkpoints: 100
  checkpoint_spacing: linear
  evaluations: 20
  eval_blocks: 10
  track: [heads, geometry]
  log_every: 10
  device: auto
  precision: auto
  compile: auto
  cuda_graphs: auto
  threads: null

wandb:
  mode: offline
  project: toylab
  entity: null

hydra:
  help:
    template: |
      Train a small decoder to count or to track boxes, with or without a chain of thought.

        toylab-train mode=thinking                        the default preset, on generated text
        toylab-train mode=nonthinking experiment=paper    the paper's run, for a GPU
        toylab-train -m mode=thinking,nonthinking seed=1,2,3 hydra/launcher=joblib out=runs/sweep
        toylab-train task=boxes mode=nonthinking          entity tracking
        toylab-train code=hops.py task=hops               a task of your own
        toylab-train resume=runs/sweep/thinking-seed1

      In a checkout, `python train.py` is the same command.

      == Choices ==
      ${hydra.help.footer}

      == Settings, as key=value or group.key=value ==
      $CONFIG
