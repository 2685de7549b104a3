import pytest

pytest_plugins = ["voltray.testing.fixtures"]


@pytest.fixture
def group():
    """A consumer group that no other test uses."""
    from uuid import uuid4

    return f"group-{uuid4().hex[:8]}"
