"""The workloads in Quix Streams. Its processes share a consumer group."""

from __future__ import annotations

from quixstreams import Application
from quixstreams.dataframe.windows import Count, Sum

from benchmarks.engines import job as shared
from benchmarks.engines.job import Job


def _windowed(bids, query):
    # Each auction's bids are in order, so no grace is needed.
    if query == "tumbling":
        window = bids.tumbling_window(shared.WINDOW_MS)
    elif query == "sliding":
        window = bids.hopping_window(shared.WINDOW_MS, shared.SLIDE_MS)
    else:
        window = bids.session_window(shared.SESSION_GAP_MS)

    def result(row, key, timestamp, headers):
        return {"auction": int(key), "window_start": row["start"], "n": row["n"], "total": row["total"]}

    return window.agg(n=Count(), total=Sum("price")).final().apply(result, metadata=True)


def main(job: Job) -> None:
    tuning = {"consumer_extra_config": shared.TUNED_CONSUMER, "producer_extra_config": shared.TUNED_PRODUCER}
    if job.tuned:
        # A member that joins second would otherwise wait 3 s for the first one's next heartbeat.
        tuning["consumer_extra_config"] = shared.TUNED_CONSUMER | {"heartbeat.interval.ms": "200"}
    app = Application(
        job.broker,
        consumer_group=job.output,
        auto_offset_reset="earliest",
        state_dir=f"{job.folder}/state-{job.worker}",
        loglevel="WARNING",
        **(tuning if job.tuned else {}),
    )
    if job.query in ("tumbling", "sliding", "sessions"):
        bids = app.dataframe(app.topic(job.input, timestamp_extractor=lambda bid, *rest: bid["ts"]))
        results = _windowed(bids, job.query)
    else:
        bids, model = app.dataframe(app.topic(job.input)), job.model
        if job.query == "filter":
            results = bids.filter(lambda bid: bid["bidder"] % 100 == 0)
        elif job.query == "onnx_each":
            results = bids.apply(lambda bid: shared.with_scores(model, [bid])[0])
        else:
            results = bids.apply(shared.transform)
    results.to_topic(app.topic(job.output))
    app.run()


if __name__ == "__main__":
    main(Job.given())
