"""Times every feature through each of its interfaces, beside the model passes that it needs.

    python -m benchmarks.features                  all, into docs/results/speed.csv
    python -m benchmarks.features study/boxes api  the features whose names begin so, only printed

Times are CPU seconds on one thread. A feature has a small input, and a fresh one of ten times the size. It runs in a
process of its own, so that its first call pays for its imports, and the peak memory is its own with torch's.

There are two floors. `passes` is the time inside the model's passes, forward and backward, and `ratio` is the whole
time over that. `plain` is what the same products with the model's weights would take in a plain batched pass, in
which they would serve so many `tokens`. Neither shows a pass that was run and was not needed.
"""
