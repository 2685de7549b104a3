import threading

from confluent_kafka import Producer
from observability.watching import Observed, get, health, metric
from sinks_for_tests import CallbackSink

from voltray import Outage, Pipeline, sinks, sources
from voltray.core.clock import Clock
from voltray.testing import LogSource, eventually


def test_ready_only_while_running():
    log = LogSource()
    with Observed(Pipeline().consume_from_source(log).terminate_with_sink(sinks.blackhole())) as job:
        assert (health(f"{job.url}/healthz")["code"], health(f"{job.url}/readyz")["code"]) == (200, 503)
        assert job.watch(100).verdict.cause == "Waiting for records."
        reading = job.watch(10, lambda: log.append(range(50)))
        assert (reading.verdict.status, reading.verdict.stage, round(reading.now.read)) == ("keeping up", None, 50)
        assert health(f"{job.url}/readyz")["code"] == 200
        job.stop()
        job.look()
        assert (health(f"{job.url}/healthz")["code"], health(f"{job.url}/readyz")["code"]) == (200, 503)


def test_a_stage_that_hangs_fails_readiness_and_later_liveness():
    log, answers = LogSource(), []
    log.append([1])

    def hang(record):
        for seconds in (31, 300):
            job.clock.sleep(seconds)
            job.look()
            answers.append([health(f"{job.url}/{path}") for path in ("readyz", "healthz")])
        answers.append(metric(get(f"{job.url}/metrics")[1], "voltray_stalled", stage="hang"))
        return record

    with Observed(Pipeline().consume_from_source(log).process_with(hang).terminate_with_sink(sinks.blackhole())) as job:
        assert job.watch(10).verdict.status == "keeping up"
    early, late, gauge = answers
    assert [answer["code"] for answer in early + late] == [503, 200, 503, 503]
    assert (early[0]["status"], early[0]["stage"], gauge) == ("stalled", "hang", 1)
    assert early[0]["cause"] == "The processor hang has spent 31 s on one batch."


def test_no_outage_is_long_enough_to_fail_liveness():
    log, mended = LogSource(), threading.Event()
    log.append([1])

    def write(rows):
        if not mended.is_set():
            raise Outage("the database is down")

    pipeline = Pipeline().consume_from_source(log).terminate_with_sink(CallbackSink(write=write))
    with Observed(pipeline, {"stall_timeout": "10ms"}, clock=Clock()) as job:
        worker = threading.Thread(target=job.run_until, args=[mended.is_set])
        worker.start()
        try:
            eventually(lambda: job.status().running_for().get("callback", 0) > 0.2)
            job.look()
            ready, alive = health(f"{job.url}/readyz"), health(f"{job.url}/healthz")
        finally:
            mended.set()
            worker.join()
    assert (ready["code"], alive["code"]) == (503, 200)
    assert alive["cause"] == "callback: the database is down. Retrying."


def test_a_stage_that_is_slow_to_open_is_starting_not_stalled():
    log, verdicts = LogSource(), []
    log.append([1])

    class Model:
        def open(self):
            job.observer.monitor.ends = {"0": 1}
            for _ in range(3):
                job.clock.sleep(400)
                verdicts.append(job.look().verdict)

        def __call__(self, record):
            return record

    pipeline = Pipeline().consume_from_source(log).process_with(Model()).terminate_with_sink(sinks.blackhole())
    with Observed(pipeline) as job:
        assert job.watch(10).verdict.status == "keeping up"
    assert {(verdict.status, verdict.alive) for verdict in verdicts} == {("starting", True)}


def test_transaction_markers_are_no_lag(kafka, group):
    topic = kafka.create_topic()
    source = sources.kafka(topic, bootstrap_servers=kafka.address, group_id=group)
    producer = Producer({"bootstrap.servers": kafka.address, "transactional.id": group, "enable.metrics.push": False})
    producer.init_transactions(60)
    with Observed(Pipeline().consume_from_source(source).terminate_with_sink(sinks.blackhole()), clock=Clock()) as job:
        for end in (producer.commit_transaction, producer.abort_transaction, lambda timeout: None):
            producer.begin_transaction()
            producer.produce(topic, b"x")
            producer.flush()
            end(60)
        job.run_until(lambda: job.observer.monitor.ends == {f"{topic}/0": 4} and job.look().now.read_lag == 0, "60s")
        assert job.status().total("records_written") == 1
    producer.abort_transaction(60)
