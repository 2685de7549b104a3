from uuid import uuid4

import pytest

from voltray import resources, stores


@pytest.fixture
def volt_store(voltdb):
    """Makes stores for one window that no other test uses."""
    unique = uuid4().hex

    def make(name="window", **options):
        return stores.voltdb(f"{name}-{unique}", resource=resources.voltdb(servers=voltdb.address), **options)

    return make


@pytest.fixture(params=["rocksdb", "voltdb"])
def store(request, tmp_path):
    """Makes stores of each kind. Those of one name are the same place."""
    if request.param == "voltdb":
        return request.getfixturevalue("volt_store")
    return lambda name="window", **options: stores.rocksdb(tmp_path / name, **options)
