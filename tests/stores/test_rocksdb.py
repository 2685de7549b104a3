import os
import signal

import pytest
from processes import actor_pid
from stores_help import event, once_each, open_shelf, rows, sliding_by_batch, summing

from voltray import VoltrayError, sources, stores
from voltray.testing import LogSource, Simulation, eventually, run


def test_a_folder_that_is_in_use_is_waited_for(tmp_path):
    log = LogSource()
    log.append([event(1), event(15)])
    pipeline, kept = summing(log, stores.rocksdb(tmp_path))
    with Simulation(pipeline) as simulation, open_shelf(stores.rocksdb(tmp_path)) as holder:
        sleep = simulation.clock.sleep
        seen = []

        def let_go(seconds):
            if not seen and (problems := simulation.status().problems()):
                seen.extend(problems)
                holder.close()
                holder.close = lambda: None
            sleep(seconds)

        simulation.clock.sleep = let_go
        simulation.run_until(lambda: kept.records)
    assert "is in use by another job" in seen[0]


def test_a_path_that_is_a_file_is_named_before_anything_starts(tmp_path):
    (tmp_path / "state").write_text("")
    with pytest.raises(VoltrayError, match=r"cannot make the RocksDB store in .*state.*: Not a directory"):
        run(summing(LogSource(), stores.rocksdb(tmp_path / "state"))[0])


def test_killing_the_actor_that_holds_the_database_loses_and_repeats_nothing(tmp_path):
    def numbered(number):
        return {"k": f"key {number % 7}", "ts": number * 20, "v": number}

    pipeline, kept = summing(sources.generate(numbered, tps=1000, max_event_count=6000), stores.rocksdb(tmp_path))
    with pipeline.start(parallelism=1) as job:
        victim = actor_pid(job, "window")
        eventually(lambda: kept.records, timeout=120)
        os.kill(victim, signal.SIGKILL)
        assert job.wait().restarts == 1
    assert rows(once_each(kept.records)) == sliding_by_batch(map(numbered, range(6000)), 10_000, 10_000)
