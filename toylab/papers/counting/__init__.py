"""The paper "Targeted Retrieval, Compact Representations": counting with and without a chain of thought."""

import toylab
from toylab.papers.counting.needles.task import NeedlesTask
from toylab.papers.counting.task.task import CountingTask

toylab.register(CountingTask)
toylab.register(NeedlesTask)
