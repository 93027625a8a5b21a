"""Fills the compiler's cache in another process, while the GPU is busy with a first phase that is not compiled."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch

from toylab.budget import free_bytes
from toylab.config import RunConfig
from toylab.tasks.batch import Batch
from toylab.tasks.data import TrainingData
from toylab.tasks.vocabulary import Vocabulary
from toylab.training.hardware import Hardware
from toylab.training.step import Stepper
from toylab.workers import on_the_side

FREE_BYTES_FOR_A_NUMBER = 400
"""For each token, layer and unit of width. That leaves room for both processes' steps, twice over."""


def compiling_ahead(stepper: Stepper, config: RunConfig, data: TrainingData, step: int) -> AbstractContextManager[None]:
    """For training that goes on from this step. A worker would not have a user's own parts."""
    hardware, model = stepper.hardware, config.model
    if not (stepper.compiles_late and step < config.train.lm_steps and model.is_standard and hardware.processes == 1):
        return nullcontext()
    batch = data.batch(config.seed, config.train.lm_steps + 1, config.train.batch_size)
    if free_bytes(hardware.device) < FREE_BYTES_FOR_A_NUMBER * batch.tokens.numel() * model.layers * model.width:
        return nullcontext()
    return on_the_side(partial(_compile, config, hardware, data.vocabulary, data.components, batch))


def _compile(
    config: RunConfig, hardware: Hardware, vocabulary: Vocabulary, components: tuple[str, ...], batch: Batch
) -> None:
    if hardware.device.type == "cuda":
        torch.cuda.set_device(hardware.device)
    model = config.untrained(vocabulary).to(hardware.device)
    stepper = Stepper(model, components, config.train, config.optim, replace(hardware, cuda_graphs=False))
    stepper.backward(batch.to(hardware.device), first_phase=False)
