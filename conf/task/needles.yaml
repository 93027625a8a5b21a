name: needles
haystack: null
lengths: [1000]
counts: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
seeds: 30
question: count
domain: city
cue: true
found: false
max_tokens: null
