"""Runs voltray, the bare loop and the peers on one broker, checks their output, and prints Markdown tables."""

from __future__ import annotations

import argparse
import compileall
import logging
import signal
import sys
from contextlib import closing
from pathlib import Path

from benchmarks import installs, isolation, probes, suite
from benchmarks.processes import ROOT
from benchmarks.workloads import ENGINES, WORKLOADS
from voltray.sandbox import KafkaServer


def _groups() -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for workload in WORKLOADS.values():
        groups.setdefault(workload.group, []).append(workload.name)
    return groups | {"latency": ["latency"], "checks": list(probes.CHECKS)}


def _options() -> argparse.Namespace:
    groups = _groups()
    everything = [name for names in groups.values() for name in names]
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="groups and their workloads:\n" + "\n".join(f"  {g}: {' '.join(names)}" for g, names in groups.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("workloads", nargs="*", help="workloads or groups; by default all")
    parser.add_argument("--engines", help=f"some of {','.join(ENGINES)}, or all; by default each workload's usual ones")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of every input (default 1)")
    parser.add_argument("--seconds", type=float, default=5, help="how long a steady rate is watched (default 5)")
    parser.add_argument("--repeats", type=int, default=1, help="interleaved runs, of which the median is shown")
    parser.add_argument("--timeout", type=float, default=60, help="seconds after which a run fails (default 60)")
    parser.add_argument("--json", type=Path, default=Path("build/benchmarks.json"), help="where every run is saved")
    options = parser.parse_args()
    options.workloads = [name for each in options.workloads or everything for name in groups.get(each, [each])]
    options.engines = list(ENGINES) if options.engines == "all" else options.engines and options.engines.split(",")
    for kind, given, known in [("workload", options.workloads, everything), ("engine", options.engines or [], ENGINES)]:
        if unknown := [name for name in given if name not in known]:
            parser.error(f'there is no {kind} "{unknown[0]}"; choose from {", ".join(known)}')
    return options


def _prepare(engines: set[str]) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    with closing(KafkaServer()) as broker:
        broker.command()  # Fetches its jars.
    # An installed package has its bytecode, and so do the peers.
    for folder in ("voltray", "actors", "connectors", "benchmarks"):
        compileall.compile_dir(ROOT / folder, quiet=2)
    if "flink" in engines:
        installs.flink_classpath()
    for peer in engines & installs.PYTHON_PEERS.keys():
        installs.python_of(peer)


def main() -> int:
    options = _options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isolation.is_inside():
        isolation.start_loopback()
        return suite.run(options)
    _prepare({engine for name in options.workloads for engine in suite.engines_for(name, options.engines)})
    return isolation.run_again_inside()


if __name__ == "__main__":
    sys.exit(main())
