import pytest
from certificates import Authority


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="session")
def stranger(tmp_path_factory):
    """An authority that no server trusts."""
    return Authority(tmp_path_factory.mktemp("strangers"))


@pytest.fixture(scope="session")
def server_identity(authority):
    """Good for 127.0.0.1, and not for localhost."""
    return authority.issue("server")


@pytest.fixture(scope="session")
def client_identity(authority):
    return authority.issue("client")


@pytest.fixture(autouse=True)
def no_secret_is_logged(caplog):
    """Every secret in these tests has the same word in it."""
    caplog.set_level("DEBUG")
    yield
    assert not [line for record in caplog.get_records("call") if "s3cret" in (line := caplog.handler.format(record))]
