"""The `jobs` and `rescale` commands."""

from __future__ import annotations

from typing import Annotated

import typer

from voltray.actors.control import JobState, Request, ask, running_jobs
from voltray.core.errors import ConfigError, VoltrayError, suggestion


def _line(job_id: str, job: JobState) -> str:
    limits = (
        f"{job.most}" if job.least == job.most else f"{job.least} to {min(job.most, max(job.partitions, job.least))}"
    )
    actors = f"{job.sources} source actors for {job.partitions} partitions"
    return f"{job_id}  {job.name}  {job.state}  {actors}  parallelism {limits}"


def jobs() -> None:
    """List your pipelines whose driver is on this machine."""
    for job_id, job in running_jobs().items():
        print(_line(job_id, job))


def rescale(
    job: Annotated[str, typer.Argument(help="A pipeline's name, or its id from `voltray jobs`.")],
    parallelism: Annotated[int, typer.Argument(min=1, help="The most source actors.")],
    min_parallelism: Annotated[int | None, typer.Option(min=1, help="Follow the load, from this many up.")] = None,
) -> None:
    """Set the parallelism of a running pipeline. Run it on the driver's machine: for a cluster, the head."""
    if min_parallelism and min_parallelism > parallelism:
        raise ConfigError(f"--min-parallelism {min_parallelism} is more than the parallelism, {parallelism}")
    running = running_jobs()
    matches = [job_id for job_id, state in running.items() if job in (job_id, state.name)]
    if not matches:
        names = (state.name for state in running.values())
        raise ConfigError(f'no pipeline "{job}" is running on this machine{suggestion(job, names)}')
    if len(matches) > 1:
        raise ConfigError(f'several pipelines are named "{job}"; give one of the ids {", ".join(matches)}')
    state = ask(matches[0], Request(parallelism, min_parallelism))
    if state is None:
        raise VoltrayError(f'"{job}" did not answer')
    print(_line(matches[0], state))
