"""The analyze command."""

from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from toylab.cli.shell import one_line_errors, overrides, quote_numeric_paths, resolved, run_hydra
from toylab.errors import UserError


def main() -> None:
    with one_line_errors():
        quote_numeric_paths()
        run_hydra("analyze", _job)


def _job(composed: DictConfig) -> None:
    values = resolved(composed)
    if values["run"] is None:
        raise UserError("There is nothing to analyse. Give run=DIR: a run, or a folder of runs.")
    # Imported here, so that --help and a mistyped key do not wait for torch.
    from toylab.cli.analysis import AnalyzeConfig, analyze, export
    from toylab.settings import parse_settings

    if isinstance(values["group_by"], str):
        values["group_by"] = [values["group_by"]]
    config = parse_settings(AnalyzeConfig, values)
    if config.export is None:
        print(f"The report is {analyze(config)}")
        return
    typed = [override.key_or_group for override in overrides(HydraConfig.get().overrides.task)]
    if extra := [key for key in typed if key.partition(".")[0] in ("study", "group_by", "out")]:
        raise UserError(f"export only writes a model, so {extra[0]} cannot apply. Run the two separately.")
    export(config, Path(config.export))
    print(f"The model and its tokenizer are in {config.export}")
