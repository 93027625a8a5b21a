defaults:
  - _self_
  - study: all
  - task: needles
  - mode: nonthinking
  - hf: null
  - choices
  - no_hydra_files

out: null
device: auto
code: null

study:
  blocks: 30
  controls: 10
  heads: null
  side_ablations: true
  layers: null
  full_grids: false
  windows: null
  over: null
  dynamics_blocks: 10
  path_score: relative
  sparsity: 0.05
  labels: null
  spans: null
  pairs: 100

# For your own runs.
run: null
step: null
group_by: null
test_on: null
plot: null
export: null
wandb:
  mode: disabled
  project: null
  entity: null

# For a pretrained model.
trace: own
dry_run: false
hf:
  name: null
  revision: null
  tokenizer: null
  adapter: null
  dtype: auto
  device_map: null
  quantize: null
  yarn: null
  max_positions: null
  memory_mb: null
  chat: true
  reference_tokenizer: null
  thinking: {name: null, system: null, off_system: null, prompted: false, temperature: 0, top_k: null, top_p: 1}
  url: null
  concurrency: 8
  retries: 5
  timeout: 600
  served_name: null
  checkpoints: []

hydra:
  help:
    template: |
      Run studies on your runs or on a pretrained model, and write tables and one report.

        toylab-analyze run=runs/sweep                     a run, or a folder of runs
        toylab-analyze run=runs/sweep 'study=[heads,probes]'
        toylab-analyze run=runs/sweep study=heads step=400   into runs/sweep/analysis/step_400
        toylab-analyze run=runs/sweep 'group_by=[task.window]' out=by-window
        toylab-analyze run=runs/sweep 'test_on={window:128}' out=longer
        toylab-analyze run=runs/sweep 'plot=[heads/top_score/T_h]'   a measure against the swept settings
        toylab-analyze run=runs/sweep/analysis            draw the report again from its tables
        toylab-analyze run=reference/counting out=analysis   the runs that come with toylab
        toylab-analyze run=runs/sweep/thinking-seed1 export=exported
        toylab-analyze hf=qwen3-8b task=needles 'mode=[nonthinking,thinking]' study=behavior
        toylab-analyze hf=qwen3-8b task=needles dry_run=true   what each study will cost, in plan.csv
        toylab-analyze 'hf=[smollm2,smollm2-360m]' study=behavior
        toylab-analyze -m hf=qwen3-4b,qwen3-8b mode=nonthinking,thinking study=behavior,heads out=runs/qwen \
            hydra/launcher=submitit_slurm hydra.launcher.gpus_per_node=1   a job for each, and one report
        toylab-analyze hf=smollm2 task=boxes task.path=stories.jsonl
        toylab-analyze run=runs/sweep code=logit_lens.py   with a study of your own

      In a checkout, `python analyze.py` is the same command.

      == Choices ==
      ${hydra.help.footer}

      == Settings, as key=value or group.key=value ==
      $CONFIG
