import random
import subprocess
import sys
import time
from itertools import groupby

import pytest

from voltray import ConfigError, Pipeline, sinks, sources
from voltray.engine.scaling import Autoscaler, Reading
from voltray.testing import eventually


def simulated(arrivals, capacity=lambda sources: 1000 * sources, seconds=3600, outage=lambda second: False):
    """The source counts that a queue with this rate of arrivals goes through, and its lag at the end."""
    scaler, history = Autoscaler(1, 16, interval=10), []
    records = lag = busy = 0
    for second in range(seconds):
        count = scaler.wanted
        lag += arrivals(second)
        done = 0 if outage(second) else min(lag, capacity(count))
        records, lag, busy = records + done, lag - done, busy + (outage(second) or done / capacity(count))
        scaler.observe(Reading(second, count, records, lag, {"source": busy}, outage(second)))
        history.append(count)
    return [count for count, _ in groupby(history)], lag


def test_parallelism_follows_a_burst_up_and_comes_down_afterwards():
    counts, lag = simulated(lambda second: 6000 if 100 < second < 1000 else 200)
    assert (counts[:4], counts[-1], lag) == ([1, 2, 4, 8], 1, 0)
    assert len(counts) <= 7


@pytest.mark.parametrize("rate", [300, 900, 1000, 1100, 1900, 2100, 3900, 7000])
def test_a_steady_noisy_load_does_not_make_it_flap(rate):
    chance = random.Random(rate)
    counts, lag = simulated(lambda second: rate * chance.uniform(0.5, 1.5))
    assert counts[: counts.index(max(counts))] == sorted(counts[: counts.index(max(counts))])
    assert counts[counts.index(max(counts)) :] == sorted(counts[counts.index(max(counts)) :], reverse=True)
    assert lag < rate * 10


def test_bursts_that_keep_coming_back_soon_stop_it_shrinking():
    counts, _ = simulated(lambda second: 1800 if second % 150 < 50 else 10)
    assert len(counts) <= 6


def test_an_outage_adds_no_actors_and_growth_that_gains_nothing_is_held_back():
    assert simulated(lambda second: 100, outage=lambda second: second > 20)[0] == [1]
    assert simulated(lambda second: 2000, capacity=lambda sources: 1000, seconds=300)[0] == [1, 2]


@pytest.mark.parametrize(
    "options", [{"min_parallelism": 0}, {"min_parallelism": 3, "parallelism": 2}, {"source_cpus": 1.5}]
)
def test_limits_that_cannot_hold_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Pipeline().consume_from_source(sources.collection([1])).terminate_with_sink(sinks.memory()).execute(**options)


def source_actors(job):
    return sum(address.stage == "source" for address in job.hosts.whereabouts())


@pytest.mark.timeout(400)
def test_a_backlog_raises_parallelism_and_it_falls_again_with_nothing_lost(kafka, group):
    def slowly(value):
        time.sleep(0.005)
        return value

    topic, kept = kafka.create_topic(partitions=2), sinks.memory()
    source = sources.kafka(topic, bootstrap_servers=kafka.address, group_id=group, format="json")
    pipeline = Pipeline(group).consume_from_source(source).process_with(slowly).terminate_with_sink(kept)
    sent = 0

    def grown():
        nonlocal sent
        for partition in range(2) if sent - len(kept.records) < 2000 else ():
            kafka.send(topic, range(sent, sent + 500), partition=partition)
            sent += 500
        return source_actors(job) == 2

    def command(*arguments):
        return subprocess.run([sys.executable, "-m", "voltray", *arguments], capture_output=True, text=True)

    with pipeline.start(min_parallelism=1, parallelism=2, scale_interval="2s", actor_timeout="1m") as job:
        assert eventually(lambda: source_actors(job)) == 1
        eventually(grown, 120)
        eventually(lambda: source_actors(job) == 1, 180)

        assert command("rescale", group, "2").stdout.endswith("parallelism 2\n")
        eventually(lambda: source_actors(job) == 2 and job.status().state == "running")
        assert f"{group}  running  2 source actors for 2 partitions" in command("jobs").stdout
        assert job.stop().restarts == 0
    assert sorted(kept.records) == list(range(sent))
    assert f'no pipeline "{group}" is running' in command("rescale", group, "1").stderr
