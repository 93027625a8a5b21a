"""One flat name for each estimate, as `metrics.jsonl`, wandb and `plot` have them."""

import pandas as pd

from toylab.study.results import ESTIMATE


def flat_names(estimates: pd.DataFrame) -> list[str]:
    """Each row's measure and then its keys, such as `top_score/T_h` or `accuracy_by_count/3`."""
    keys = estimates.drop(columns=["run", "trace", "detail", *ESTIMATE], errors="ignore").convert_dtypes()
    rows = keys.itertuples(index=False) if len(keys.columns) else ()
    return ["/".join(str(key) for key in row if pd.notna(key)).replace(" ", "_") for row in rows]
