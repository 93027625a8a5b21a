"""What Hydra must know of a stored run before it composes the command that resumes it."""

from collections.abc import Sequence

from toylab.jobs.overrides import overrides, text_of


def with_stored_task(arguments: Sequence[str]) -> list[str]:
    """Without the run's own task, `task.KEY` would be looked up among the default task's keys."""
    given = {override.key_or_group: override for override in overrides(arguments)}
    if "resume" not in given or given["resume"].value() is None or "task" in given:
        return list(arguments)
    if not any(key.startswith("task.") for key in given):
        return list(arguments)
    from toylab.runs import RunFolder, locate  # Only now, as it imports torch.

    return [f"task={RunFolder(locate(text_of(given['resume']))).config()['task']['name']}", *arguments]
