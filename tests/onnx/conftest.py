import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import voltray.connectors.onnx  # noqa: F401  Turns telemetry off before a test imports ONNX Runtime itself.


@pytest.fixture
def export(tmp_path):
    """Writes a model from its text form, with weights by name."""

    def write(graph, name="model.onnx", external=False, **weights):
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}')
        model.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(array), key) for key, array in weights.items()
        )
        staged = tmp_path / f"staged-{name}"
        onnx.save(model, staged, save_as_external_data=external, location=f"{name}.data", size_threshold=0)
        return staged.replace(tmp_path / name)

    return write
