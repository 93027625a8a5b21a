# A run folder has a format of its own, so Hydra writes no folders and no logs.
defaults:
  - override /hydra/hydra_logging: none
  - override /hydra/job_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${oc.select:out,.}
    subdir: .
  job:
    chdir: false
