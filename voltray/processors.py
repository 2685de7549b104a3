"""Ready-made stages for process_with. Those of other installed packages appear here too."""

from functools import partial
from typing import TYPE_CHECKING

from voltray.core import registry

if TYPE_CHECKING:
    from voltray.connectors.javascript import JavascriptProcessor
    from voltray.connectors.onnx.processor import OnnxProcessor
    from voltray.connectors.voltdb.cache import VoltdbCacheProcessor

    javascript = JavascriptProcessor
    onnx = OnnxProcessor
    voltdb_cache = VoltdbCacheProcessor

__getattr__ = partial(registry.attribute, "processor")
