"""Where windows keep their state, when replay will not do. Those of other installed packages appear here too."""

from functools import partial
from typing import TYPE_CHECKING

from voltray.core import registry

if TYPE_CHECKING:
    from voltray.connectors.rocksdb import RocksdbStore
    from voltray.connectors.voltdb.store import VoltdbStore

    rocksdb = RocksdbStore
    voltdb = VoltdbStore

__getattr__ = partial(registry.attribute, "store")
