"""From a shell's command line to Hydra, which runs one job, or a sweep of them through a launcher."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import hydra
from omegaconf import DictConfig

from toylab.cli.messages import one_line_errors
from toylab.jobs.choices import CONF, choices
from toylab.jobs.overrides import Arguments

SWEEP_OPTIONS = {"-m", "--multirun"}


@dataclass(frozen=True)
class CommandLine:
    arguments: Arguments
    options: list[str]
    """Hydra's own, such as `-m` and `--cfg job`."""

    @classmethod
    def read(cls, command: str) -> Self:
        """Parse `sys.argv`, and run its `code=` files."""
        settings = [word for word in sys.argv[1:] if _is_setting(word)]
        options = [word for word in sys.argv[1:] if not _is_setting(word)]
        if "hydra.mode=MULTIRUN" in settings:
            options.append("--multirun")
        arguments = Arguments.parse(command, settings, is_sweep=bool(SWEEP_OPTIONS & set(options)))
        arguments.run_code()
        return cls(arguments, options)

    @property
    def is_sweep(self) -> bool:
        return bool(SWEEP_OPTIONS & set(self.options))

    @property
    def asks_for_help(self) -> bool:
        return self.options in (["--help"], ["-h"])

    @property
    def only_informs(self) -> bool:
        """Whether Hydra will print something, and run no job."""
        informing = {"--help", "-h", "--hydra-help", "--version", "--cfg", "-c", "--info", "-i"}
        return any(option.partition("=")[0] in informing for option in self.options)

    def launch(self, arguments: Arguments, job: Callable[[DictConfig], object]) -> None:
        """Have Hydra call `job` with the settings of each job that these arguments make."""
        if self.asks_for_help:
            sys.stdout.write(f"{self.arguments.help()}\n")  # In one write, which `| head` cannot break off.
            return
        os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and leaves the wording to us.
        sys.argv[1:] = [*arguments.lines, *self.options]  # argparse needs the settings together.
        if not self.is_sweep:  # Hydra prints a line of its own for any error that leaves a job.
            job = one_line_errors()(arguments.explaining_errors()(job))
        with arguments.explaining_errors(), choices(arguments.command):
            hydra.main(str(CONF), arguments.command, version_base="1.3")(job)()


def _is_setting(word: str) -> bool:
    return not word.startswith("-") and ("=" in word or word.startswith("~"))
