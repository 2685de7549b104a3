"""Helpers for testing pipelines and connectors. For real servers, see `voltray.testing.fixtures`."""

from voltray.testing.clock import ManualClock
from voltray.testing.log import LogSource
from voltray.testing.simulation import Simulation, run
from voltray.testing.waiting import eventually

__all__ = ["LogSource", "ManualClock", "Simulation", "eventually", "run"]
