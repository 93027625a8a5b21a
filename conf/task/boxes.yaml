name: boxes
boxes: 7
objects: 100
max_objects: 3
mean_objects: 1
operations: 12
kinds: [put, remove, move]
shuffled: 0
curriculum: 0
scenarios: []
seed: 21234
worlds: 5000
examples: 5000
trials: 100
prompt: completion
path: null
