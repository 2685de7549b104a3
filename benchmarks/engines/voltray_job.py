"""Runs one job in voltray."""

from __future__ import annotations

import os
import signal
import sys
import threading

from benchmarks.engines.job import Job


def _ray_alone(job: Job) -> None:
    from voltray.actors import runtime

    runtime.connect(None)
    job.note("ready")
    sys.stdin.read()


def _kill_on_request(job: Job, running) -> None:
    """Each line of input says whether a source's or a sink's actor is to die."""
    import ray

    for role in map(str.strip, sys.stdin):
        actors = running.hosts.actors.items()
        actor = next(actor for address, actor in actors if (address.stage in running.plan.sinks) == (role == "sink"))
        os.kill(ray.get(actor.__ray_call__.remote(lambda self: os.getpid())), signal.SIGKILL)
        job.note(role)


def main(job: Job) -> None:
    # Imports wait until here, so that Ray's own start is timed without them.
    if job.query == "ray_alone":
        _ray_alone(job)
    elif job.query == "frames":
        from benchmarks.engines import frames

        frames.run(job)
    else:
        from benchmarks.engines.voltray_pipelines import pipeline_for

        running = pipeline_for(job).start()
        threading.Thread(target=_kill_on_request, args=(job, running), daemon=True).start()
        running.wait()


if __name__ == "__main__":
    main(Job.given())
