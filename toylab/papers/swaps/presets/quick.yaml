# For comparing many models: each gets the same steps, and its rate decays whether or not it has mastered the task.
task:
  length: 24

optim:
  decay_at_cap: true

train:
  steps: 1000
  batch_size: 10
  batch_tokens: 800
  mastery: 0.5
  checkpoints: 4
  evaluations: 1
