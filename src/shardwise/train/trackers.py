"""`--report-to`: the metrics also go to Weights & Biases or MLflow, which their own environment variables set up."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.train.folder import Chart, RunFolder
from shardwise.train.options import Options

_IDS = "trackers.json"  # so that a run that resumes goes on in the same charts
_PROJECT = "shardwise"


@contextlib.contextmanager
def open_trackers(options: Options, folder: RunFolder) -> Iterator[list[Chart]]:
    """One that cannot start stops the run while that costs nothing. One that fails later is dropped."""
    settings = {name: value for name, value in asdict(options).items() if value is not None}
    with contextlib.ExitStack() as stack:
        charts = []
        for name in dict.fromkeys(options.report_to or ()):
            ids = folder.read_json(_IDS) or {}
            try:
                ids[name], chart = stack.enter_context(_TRACKERS[name](ids.get(name), folder, settings))
            except Exception as error:
                raise ShardwiseError(f"--report-to {name} could not start: {error}") from error
            folder.write_json(_IDS, ids)
            charts.append(_until_it_fails(name, chart))
        yield charts


@contextlib.contextmanager
def _wandb(run_id: str | None, folder: RunFolder, settings: dict[str, Any]) -> Iterator[tuple[str, Chart]]:
    import wandb

    usual = {"project": _PROJECT, "name": folder.name, "dir": folder.store.location if folder.store.local else None}
    unset: Any = {key: value for key, value in usual.items() if f"WANDB_{key.upper()}" not in os.environ}
    quiet = wandb.Settings(console="off", quiet=True)  # Its capture of the terminal would break the progress bar.
    with wandb.init(id=run_id, resume="allow", config=settings, settings=quiet, **unset) as run:
        # Its own step may only grow, and a run that resumes goes back to its checkpoint's.
        run.define_metric("*", step_metric="step")
        yield run.id, lambda step, values: run.log({**values, "step": step})


@contextlib.contextmanager
def _mlflow(run_id: str | None, folder: RunFolder, settings: dict[str, Any]) -> Iterator[tuple[str, Chart]]:
    import mlflow

    if not {"MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"} & os.environ.keys():
        mlflow.set_experiment(_PROJECT)
    with mlflow.start_run(run_id, run_name=folder.name) as run:
        if run_id is None:  # They cannot be changed.
            mlflow.log_params(settings)
        yield run.info.run_id, lambda step, values: mlflow.log_metrics(dict(values), step, synchronous=False)
        mlflow.flush_async_logging()


_TRACKERS: dict[str, Callable[..., contextlib.AbstractContextManager[tuple[str, Chart]]]] = {
    "wandb": _wandb,
    "mlflow": _mlflow,
}


def _until_it_fails(name: str, chart: Chart) -> Chart:
    has_failed = False

    def guarded(step: int, values: Mapping[str, float]) -> None:
        nonlocal has_failed
        try:
            if not has_failed:
                chart(step, values)
        except Exception as error:
            has_failed = True
            warnings.warn(f"{name} failed at step {step}, and the run goes on without it: {error}", stacklevel=1)

    return guarded
