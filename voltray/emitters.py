"""What ends one phase and starts others. Those of other installed packages appear here too."""

from functools import partial
from typing import TYPE_CHECKING

from voltray.core import registry

if TYPE_CHECKING:
    from voltray.connectors.batching import BatchingEmitter
    from voltray.connectors.voltdb.emitter import VoltdbProcedureEmitter

    batching = BatchingEmitter
    voltdb_procedure = VoltdbProcedureEmitter

__getattr__ = partial(registry.attribute, "emitter")
