"""What a model is asked: examples with named spans, and the tasks that make and score them."""
