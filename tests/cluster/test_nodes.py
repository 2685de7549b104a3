import json
import os
import random
import signal
import subprocess
import sys
import textwrap
from collections import Counter
from datetime import datetime

import numpy as np
import onnx
import pytest

from voltray import ConfigError, Pipeline, VoltrayError, agg, sinks, sources, stores, windows
from voltray.engine.messages import Address
from voltray.testing import eventually

PATIENCE = 120
PARTITIONS = 3


def machines_of(job, stage=None):
    return {machine for address, machine in job.hosts.whereabouts().items() if stage in (None, address.stage)}


@pytest.mark.timeout(600)
def test_windows_stay_exact_while_nodes_are_killed_cut_off_and_added(cluster, kafka, group):
    workers = cluster.add({}, {}, {})
    bids, totals = kafka.create_topic(partitions=PARTITIONS), kafka.create_topic()
    chance, sent, seconds = random.Random(8), [], iter(range(0, 1000, 25))

    def send_more():
        """25 s of events, which leaves a window open."""
        start = next(seconds) * 1000
        for partition in range(PARTITIONS):
            events = [
                {"key": chance.randrange(5), "price": chance.randrange(99), "ts": start + n * 50} for n in range(500)
            ]
            kafka.send(bids, events, partition=partition)
            sent.extend(events)

    def expected():
        closed = (sent[-1]["ts"] - 1000) // 10_000
        sums = Counter()
        for event in sent:
            sums[event["key"], event["ts"] // 10_000] += event["price"]
        return sorted((key, window, total) for (key, window), total in sums.items() if window < closed)

    def results():
        rows = [json.loads(message.value()) for message in kafka.read(totals, len(expected()), PATIENCE)]
        return sorted((r["key"], datetime.fromisoformat(r["window_start"]).timestamp() // 10, r["total"]) for r in rows)

    source = sources.kafka(bids, bootstrap_servers=kafka.address, group_id=group, format="json")
    pipeline = (
        Pipeline()
        .consume_from_source(source)
        .key_by("key")
        .window(windows.tumbling("10s", time="ts", grace="1s", late="drop", idle_timeout="1h"))
        .aggregate(total=agg.sum("price"))
        .terminate_with_sink(sinks.kafka(totals, exactly_once=True))
    )
    send_more()
    with pipeline.start(address=cluster.address, parallelism=PARTITIONS) as job:
        by_id = {worker.id: worker for worker in workers}
        assert results() == expected()
        assert machines_of(job, "source") == set(by_id)

        killed = job.hosts.whereabouts()[Address("source", 0)]
        send_more()
        by_id[killed].kill()
        send_more()
        assert results() == expected()

        silent = job.hosts.whereabouts()[Address("kafka", 0)]
        send_more()
        by_id[silent].signal_all(signal.SIGSTOP)
        send_more()
        assert results() == expected()
        assert machines_of(job) == set(by_id) - {killed, silent}
        by_id[silent].signal_all(signal.SIGCONT)  # Its old transactional sink wakes up too.

        send_more()
        (added,) = cluster.add({})
        eventually(lambda: machines_of(job, "source") == {*by_id, added.id} - {killed}, PATIENCE)
        send_more()
        assert results() == expected()
        assert job.stop().restarts >= 2
    assert results() == expected()


def test_sinks_sit_beside_their_sources_and_a_drained_node_repeats_nothing(cluster, kafka, group, tmp_path):
    staying, leaving = cluster.add({}, {})
    numbers, copies = kafka.create_topic(partitions=2), kafka.create_topic()
    stream = Pipeline().consume_from_source(
        sources.kafka(numbers, bootstrap_servers=kafka.address, group_id=group, format="json")
    )
    sent = 0

    def flowing(condition):
        nonlocal sent
        for partition in range(2):
            kafka.send(numbers, range(sent, sent + 20), partition=partition)
            sent += 20
        return condition()

    with stream.terminate_with_sink(sinks.kafka(copies)).start(address=cluster.address, actor_timeout="1m") as job:
        eventually(lambda: flowing(lambda: len(job.hosts.whereabouts()) == 4), PATIENCE)
        places = job.hosts.whereabouts()
        assert [places["source", n] for n in range(2)] == [places["kafka", n] for n in range(2)]
        assert machines_of(job) == {staying.id, leaving.id}

        counted = Pipeline().consume_from_source(sources.generate(lambda n: {"n": n})).window(windows.count(2))
        local = counted.aggregate(agg.count(), store=stores.rocksdb(tmp_path)).terminate_with_sink(sinks.blackhole())
        with pytest.raises(ConfigError, match="machines"):
            local.execute()

        leaving.process.send_signal(signal.SIGTERM)
        moved = lambda: list(job.hosts.whereabouts().values()) == [staying.id] * 4  # noqa: E731
        eventually(lambda: flowing(moved), PATIENCE)
        kafka.read(copies, sent, PATIENCE)
        assert job.stop().restarts == 0
    assert sorted(int(message.value()) for message in kafka.read(copies)) == list(range(sent))


def test_a_gpu_stage_waits_for_the_node_that_declares_one_and_lands_there(cluster):
    (plain,) = cluster.add({"cpus": 2})

    def pipeline(kept):
        stream = Pipeline().consume_from_source(sources.generate(lambda n: n, max_event_count=200))
        where = stream.process_with(
            lambda n: (n, os.getcwd(), os.environ["CUDA_VISIBLE_DEVICES"]), gpus=1, name="score"
        )
        return where.terminate_with_sink(kept)

    shortage = r"score\[0\] needs 1 GPU, 1 CPU, 0.25 GiB on one node; free: 0 GPU, [\d.]+ CPU, [\d.]+ GiB on 127.0.0.1"
    with pytest.raises(VoltrayError, match=f"no room after 1 s: {shortage}"):
        pipeline(sinks.memory()).execute(address=cluster.address, placement_timeout="1s")

    kept = sinks.memory()
    with pipeline(kept).start() as job:
        assert "needs 1 GPU" in eventually(lambda: job.status().conditions("outage").get("score"))
        (with_gpu,) = cluster.add({"gpus": 1})
        job.wait(PATIENCE)
    assert kept.records == [(n, str(with_gpu.folder), "0") for n in range(200)]
    assert with_gpu.folder != plain.folder


SCRIPT = """
import os, shutil, sys
from voltray import Pipeline, processors, sinks, sources
from voltray.testing import eventually
import early

def label(row):
    import late.deep.names
    return late.deep.names.show(early.add(row["y"], offset)), os.getcwd()

pipeline = Pipeline(config="configuration.yaml")
offset, kept = pipeline.config.get("offset", 0), sinks.memory()
stream = pipeline.consume_from_source(sources.generate(lambda n: {"x": 1}, tps=20))
scored = stream.process_with(processors.onnx("model.onnx", reload_interval="100ms"))
with scored.process_with(label).terminate_with_sink(kept).start() as job:
    print(*eventually(lambda: kept.records or job.done(), 120)[0])
    os.replace("newer.onnx", "model.onnx")
    print(*eventually(lambda: kept.records[-1] != kept.records[0] and kept.records[-1]))
"""
WHERE = """
import os
from voltray import sinks, sources

def define(pipeline):
    folders = sources.generate(lambda: os.getcwd(), max_event_count=1)
    pipeline.consume_from_source(folders).terminate_with_sink(sinks.stdout())
"""


def test_a_script_on_the_head_joins_and_ships_its_modules_settings_and_model(cluster, tmp_path):
    (worker,) = cluster.add({})
    files = {
        "script.py": SCRIPT,
        "configuration.yaml": "offset: 100",
        "early.py": "def add(a, b): return a + b",
        "late/__init__.py": "",
        "late/deep/names.py": "def show(number): return f'n{number:.0f}'",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
    for name, factor in [("model.onnx", 2), ("newer.onnx", 3)]:
        text = '<ir_version: 10, opset_import: ["" : 21]> m (float[n] x) => (float[n] y) { y = Mul(x, k) }'
        model = onnx.parser.parse_model(text)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), "k"))
        onnx.save(model, tmp_path / name)
    # /proc/self/cwd is another folder for every process, so the driver's import path means nothing on the worker.
    start = "import sys; sys.path[0] = '/proc/self/cwd'; exec(open('script.py').read())"
    done = subprocess.run(
        [sys.executable, "-c", start], cwd=tmp_path, env=cluster.head.environment(), capture_output=True, text=True
    )
    assert done.stdout.splitlines() == [f"n102 {worker.folder}", f"n103 {worker.folder}"], done.stderr
    (copy,) = worker.folder.glob("cache/shipped/*/model.onnx")
    assert copy.read_bytes() == (tmp_path / "model.onnx").read_bytes()

    (tmp_path / "where.py").write_text(WHERE)
    command = [sys.executable, "-m", "voltray", "run", "--address", cluster.address, "where.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{worker.folder}\n"), done.stderr
