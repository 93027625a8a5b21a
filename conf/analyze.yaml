defaults:
  - _self_
  - study: all
  - no_hydra_files

run: null
step: null
group_by: null
out: null
export: null
device: auto

study:
  blocks: 30
  controls: 10
  windows: null
  over: [behavior, heads, geometry]
  dynamics_blocks: 10

hydra:
  help:
    template: |
      Run studies on a run, or on a folder of runs, and write tables and one report.

        toylab-analyze run=runs/sweep                     every study
        toylab-analyze run=runs/sweep study=heads step=400
        toylab-analyze run=runs/sweep 'group_by=[task.window]' out=by-window
        toylab-analyze run=runs/sweep/thinking-seed1 export=exported

      In a checkout, `python analyze.py` is the same command.
      Studies: all, learning, behavior, heads, geometry, ablation, sources, transplant, dynamics.

      == Settings, as key=value or group.key=value ==
      $CONFIG
