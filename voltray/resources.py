"""Connection settings that connectors share. Those of other installed packages appear here too."""

from functools import partial
from typing import TYPE_CHECKING

from voltray.core import registry

if TYPE_CHECKING:
    from voltray.connectors.http.client import HttpClientResource
    from voltray.connectors.voltdb.resource import VoltdbResource

    http_client = HttpClientResource
    voltdb = VoltdbResource
    voltdb_client = VoltdbResource

__getattr__ = partial(registry.attribute, "resource")
