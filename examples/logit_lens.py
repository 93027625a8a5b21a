"""A study of one's own, for any task and any model.

python analyze.py code=examples/logit_lens.py run=runs/demo
python analyze.py code=examples/logit_lens.py hf=smollm2 task=boxes study=logit_lens
"""

import torch

import toylab


@toylab.register
def logit_lens(subject, task, examples):
    """The probability of the answer's first token, if each layer's state went straight to the output."""
    reads = {str(layer): toylab.Read("resid_post", "answer_query", layer) for layer in subject.layers}
    due = torch.tensor([[example.tokens[example.ends("answer_query")[0] + 1]] for example in examples])
    states = subject.run(examples, reads).values()
    by_layer = torch.cat([subject.unembed(state[:, 0]).softmax(dim=1).gather(1, due) for state in states], dim=1)
    return {"probability": by_layer, "gained in the last layer": by_layer[:, -1] - by_layer[:, -2]}
