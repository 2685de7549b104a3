"""Real servers as pytest fixtures. Put `pytest_plugins = ["voltray.testing.fixtures"]` in your conftest.py."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from voltray.sandbox import KafkaServer, VoltDBServer


@pytest.fixture(scope="session")
def kafka() -> Iterator[KafkaServer]:
    """One broker for all tests. It allows short sessions, so that a test need not wait long for a dead member."""
    with KafkaServer(properties={"group.min.session.timeout.ms": 1000}) as server:
        yield server


@pytest.fixture(scope="session")
def voltdb() -> Iterator[VoltDBServer]:
    """One database for all tests."""
    with VoltDBServer() as server:
        yield server
