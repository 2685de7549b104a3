"""A newcomer's mistakes each get a short message that names the cause."""

import signal
import subprocess
import sys

import psutil
import pytest
from processes import running

from voltray.testing import eventually

HEAD = "import threading, time\nfrom voltray import *\n\n"


def write(folder, source, stages, before=""):
    body = f"consume_from_source(sources.{source}).{stages}.terminate_with_sink(sinks.stdout())"
    (folder / "job.py").write_text(f"{HEAD}{before}\ndef define(pipeline):\n    pipeline.{body}\n")


def test_records_go_to_stdout_and_all_else_to_stderr_on_loopback_alone(tmp_path):
    write(
        tmp_path,
        "generate(str, tps=20)",
        "process_with(lambda r: print('aside') or r)",
    )
    command = [sys.executable, "-m", "voltray", "job.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert [process.stdout.readline() for _ in range(3)] == ["0\n", "1\n", "2\n"]
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        ends = {
            end.ip for member in family for each in member.net_connections() for end in (each.laddr, each.raddr) if end
        }
        commands = " ".join(word for member in family for word in member.cmdline())
        process.stdout.close()
        stderr = process.stderr.read()
    assert ends <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    # This is the process that would ask cloud metadata addresses where it is.
    assert "dashboard.py" not in commands
    assert (process.returncode, "aside" in stderr, "Traceback" in stderr) == (1, True, False)
    assert stderr.endswith("standard output has been closed, so the pipeline stops\n")


@pytest.mark.parametrize(
    ("stages", "before", "status", "message"),
    [
        ("filter(col('prise') > 1)", "", 2, 'no record has had a column "prise"; did you mean "price"?'),
        (
            "process_with(guarded)",
            "lock = threading.Lock()\ndef guarded(r):\n    return lock and r",
            2,
            "guarded cannot be sent to an actor",
        ),
        ("process_with(fail)", "def fail(row):\n    return row['cost']", 1, "fail refused record"),
    ],
)
def test_a_mistake_is_named_without_our_frames(tmp_path, stages, before, status, message):
    write(
        tmp_path,
        "collection([{'price': 2}])",
        stages,
        before,
    )
    with running(tmp_path, "job.py") as command:
        assert command.process.wait(120) == status
    assert message in command.stderr()
    assert "site-packages" not in command.stderr() and "engine/" not in command.stderr()
    assert ("return row['cost']" in command.stderr()) == (status == 1)


def test_a_second_ctrl_c_leaves_at_once(tmp_path):
    write(
        tmp_path,
        "collection([1])",
        "process_with(lambda r: print('stuck') or time.sleep(999))",
    )
    with running(tmp_path, "job.py", "--stop-timeout", "1h") as command:
        eventually(lambda: "stuck" in command.stderr(), 120)
        command.signal(signal.SIGINT)
        eventually(lambda: "Ctrl-C again" in command.stderr())
        command.signal(signal.SIGINT)
        assert (command.process.wait(60), command.leaves_no_process()) == (130, True)
    assert "Traceback" not in command.stderr()
