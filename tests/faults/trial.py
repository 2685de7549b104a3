"""One pipeline, its load, the faults that can befall it, and the check of its output."""

import json
import random
import resource
import signal
import threading
import time
import uuid
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import polars as pl
import psutil
from confluent_kafka import KafkaException, Producer, TopicPartition
from confluent_kafka.admin import OffsetSpec
from processes import Command

from faults.proxy import Proxy
from voltray.sandbox import KafkaServer
from voltray.sandbox.server import free_port
from voltray.testing import eventually

PARTITIONS = 3
SECONDS_TO_RECOVER = 180


@contextmanager
def proxied_kafka():
    """A broker that pipelines reach through a proxy, and the test directly."""
    kafka, inner = KafkaServer(), free_port()
    proxy = Proxy(inner)
    kafka.properties["listeners"] += f",PROXIED://127.0.0.1:{inner}"
    kafka.properties["advertised.listeners"] = f"PLAINTEXT://{kafka.address},PROXIED://127.0.0.1:{proxy.port}"
    kafka.properties["listener.security.protocol.map"] += ",PROXIED:PLAINTEXT"
    with kafka:
        yield kafka, proxy
    proxy.close()


class Trial:
    def __init__(self, kind, seed, folder, kafka, proxy, voltdb):
        self.kind, self.folder, self.kafka, self.proxy, self.voltdb = kind, folder, kafka, proxy, voltdb
        self.chance = random.Random(f"{seed} {kind}")
        self.topic, self.out = kafka.create_topic(partitions=PARTITIONS), kafka.create_topic()
        self.table = f"t{uuid.uuid4().hex[:8]}"
        voltdb.sql(f"CREATE TABLE {self.table} (id BIGINT NOT NULL PRIMARY KEY, k BIGINT, ts BIGINT)")
        voltdb.sql(f"PARTITION TABLE {self.table} ON COLUMN id")
        source = {"bootstrapServers": f"127.0.0.1:{proxy.port}", "topicNames": self.topic, "groupId": self.table}
        settings = {"source": {"kafka": source}, "sink": {"kafka": {"topicName": self.out}}}
        (folder / "config.yaml").write_text(json.dumps(settings | {"voltdb": voltdb.address, "table": self.table}))
        self.events = []
        self.enough = threading.Event()
        self.command = None

    def faults(self):
        faults = [self.kill_actor] * 4 + [self.freeze_actor, self.kill_driver, self.freeze_driver, self.kill_node]
        faults += [self.freeze_node, self.restart_broker, self.cut_connections, self.cut_connections, self.half_open]
        faults += [self.pause_voltdb] * 2 if self.kind in ("plain", "volt_window") else []
        return faults + ([self.fail_file_writes] * 2 if self.kind == "plain" else [])

    def start(self):
        definition = f"{Path(__file__).with_name('pipelines.py')}:{self.kind}"
        self.command = Command(self.folder, definition, "-c", "config.yaml", "-p", self.chance.randint(1, 2))

    def processes(self, name):
        found = []
        for process in psutil.Process(self.command.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [process] if name in "".join(process.cmdline()[:1]) else []
        return found

    def any_actor(self):
        return self.chance.choice(eventually(lambda: self.processes("NodeActor")))

    def freeze(self, processes, seconds):
        for action in (psutil.Process.suspend, psutil.Process.resume):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    action(process)
            time.sleep(seconds if action is psutil.Process.suspend else 0)

    def kill_actor(self):
        with suppress(psutil.NoSuchProcess):
            self.any_actor().kill()

    def freeze_actor(self):
        self.freeze([self.any_actor()], self.chance.choice([2, 14]))

    def kill_driver(self):
        self.command.kill()
        self.start()

    def freeze_driver(self):
        self.freeze([psutil.Process(self.command.process.pid)], self.chance.choice([2, 14]))

    def kill_node(self):
        """An embedded Ray has one node, so the job must end, for whatever runs it to start it again."""
        self.command.signal(0)
        self.processes("raylet")[0].kill()
        assert self.command.process.wait(SECONDS_TO_RECOVER) != 0
        self.kill_driver()

    def freeze_node(self):
        self.freeze(self.processes("raylet") + self.processes("NodeActor"), 3)

    def restart_broker(self):
        self.kafka.kill()
        self.kafka.start()

    def cut_connections(self):
        self.proxy.cut()

    def half_open(self):
        self.proxy.half_open()

    def pause_voltdb(self):
        self.voltdb.pause()
        time.sleep(2)
        self.voltdb.resume()

    def fail_file_writes(self):
        actors = self.processes("NodeActor")
        for limit in (0, resource.RLIM_INFINITY):
            for actor in actors:
                with suppress(psutil.NoSuchProcess):
                    actor.rlimit(psutil.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            time.sleep(0 if limit else 2)

    def keep_sending(self):
        settings = {"enable.idempotence": True, "log_level": 0, "reconnect.backoff.max.ms": 500}
        producer, values, second = Producer({"bootstrap.servers": self.kafka.address} | settings), random.Random(0), 1
        while not self.enough.wait(0.1):
            second += 1
            producer.poll(0)
            for number in range(60):
                event = {
                    "id": len(self.events),
                    "k": values.randrange(10),
                    "ts": second * 1000 - values.randrange(1000),
                }
                self.events.append(event)
                producer.produce(self.topic, json.dumps(event), partition=number % PARTITIONS)
        for partition in range(PARTITIONS) if self.kind != "plain" else ():
            producer.produce(
                self.topic, json.dumps({"id": 0, "k": 0, "ts": (second + 100) * 1000}), partition=partition
            )
        assert producer.flush(SECONDS_TO_RECOVER) == 0

    def written(self):
        while True:
            with suppress(KafkaException):
                (answer,) = self.kafka.admin.list_offsets({TopicPartition(self.out, 0): OffsetSpec.latest()}).values()
                return answer.result().offset
            time.sleep(0.2)

    def await_output(self):
        """Output that was already on its way does not count, so this waits for two rises."""
        for _ in range(2):
            before = self.written()
            eventually(lambda: self.alive() and self.written() > before + 2, SECONDS_TO_RECOVER)  # noqa: B023
            time.sleep(0.3)

    def alive(self):
        assert self.command.process.poll() is None, f"the job ended:\n{self.command.stderr()[-3000:]}"
        return True

    def run(self, count, allowed=None):
        """Returns how often each fault was dealt."""
        dealt = Counter()
        sender = threading.Thread(target=self.keep_sending)
        sender.start()
        self.start()
        try:
            for _ in range(count):
                self.await_output()
                fault = self.chance.choice([each for each in self.faults() if not allowed or each.__name__ in allowed])
                print(time.strftime("%H:%M:%S"), self.kind, fault.__name__, flush=True)
                dealt[fault.__name__] += 1
                fault()
            self.await_output()
            self.enough.set()
            sender.join()
            self.check()
        except TimeoutError as error:
            raise AssertionError(f"{self.kind} hangs or has lost records:\n{self.command.stderr()[-3000:]}") from error
        finally:
            self.enough.set()
            self.command.kill()
        return dealt

    def in_kafka(self):
        rows = [json.loads(message.value()) for message in self.kafka.read(self.out)]
        if self.kind == "plain":
            return [row["id"] for row in rows]
        start = pl.col("window_start").str.to_datetime(time_zone="UTC").dt.epoch("ms")
        return pl.DataFrame(rows).select("k", start, "n", "total").rows()

    def check(self):
        if self.kind == "plain":
            expected = set(range(len(self.events)))
        else:
            starts = [(pl.col("ts") // 2000 - back) * 2000 for back in (0, 1)]
            spread = pl.concat(pl.DataFrame(self.events).with_columns(start=start) for start in starts)
            expected = set(spread.group_by("k", "start").agg(pl.len(), pl.col("id").sum()).rows())
        eventually(lambda: self.alive() and set(self.in_kafka()) >= expected, SECONDS_TO_RECOVER)
        self.command.signal(signal.SIGTERM)
        assert self.command.process.wait(60) == 0, self.command.stderr()[-3000:]
        found = self.in_kafka()
        assert set(found) == expected
        if self.kind == "exactly_once":
            assert len(found) == len(expected)
        if self.kind == "plain":
            # A kill may leave a file with half a line at its end, which was never acknowledged.
            lines = [line for file in (self.folder / "out").iterdir() for line in file.read_text().split("\n")[:-1]]
            assert {json.loads(line)["id"] for line in lines} == expected
            (row,) = self.voltdb.sql(f"SELECT COUNT(*) AS n, SUM(id) AS total FROM {self.table}")
            assert (row["N"], row["TOTAL"]) == (len(expected), sum(expected))
        print(f"{self.kind}: all {len(expected):,} results are right; {len(found) - len(expected):,} came again")
