"""Poses the boxes task to a pretrained model, as text to be continued."""

from toylab.papers.boxes.task.files import text_task
from toylab.papers.boxes.task.settings import BoxesSettings
from toylab.papers.boxes.task.task import Reader
from toylab.tasks.task import Mode
from toylab.tasks.text_form import Audience, Posed, TextForm


class BoxesForm(TextForm):
    plain_text = True
    shorter = "Use shorter stories or a shorter task.prompt"

    def pose(self, settings: BoxesSettings, mode: Mode, audience: Audience) -> Posed:
        tokenizer = audience.tokenizer
        opening, _ = tokenizer.frame("")
        task = text_task(settings, Reader(tokenizer, opening, tokenizer.stop), mode)
        return Posed.of(task, "stories", task.source, prompt=settings.prompt)
