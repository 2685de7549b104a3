from contextlib import ExitStack

import pytest
import ray
from cluster.nodes import Node
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled


class Cluster:
    """A head with no CPUs, and the workers that a test adds."""

    def __init__(self, nodes):
        self._nodes = nodes
        self.head = nodes.enter_context(Node(cpus=0))
        self.address = self.head.address

    def add(self, *resources):
        """One by one: nodes on one machine that start together choose the same names for their sockets."""
        return [self._nodes.enter_context(Node(self.head, **each)) for each in resources]


@pytest.fixture
def cluster(monkeypatch):
    ray.shutdown()  # An earlier test may have embedded one.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
    ensure_token_if_auth_enabled()
    with ExitStack() as nodes:
        yield Cluster(nodes)
        ray.shutdown()
