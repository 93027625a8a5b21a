"""The paper "Do Language Models Track Entities Across State Changes?": objects in boxes."""

import toylab
from toylab.papers.boxes.task.task import BoxesTask

toylab.register(BoxesTask)
