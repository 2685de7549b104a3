import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl

from voltray import Pipeline
from voltray.core.clock import Clock
from voltray.testing import Simulation


def test_payments_from_kafka_are_scored_into_voltdb(kafka, voltdb, tmp_path):
    example = runpy.run_path(Path(__file__).parents[2] / "examples/models/fraud.py")
    payments, model = example["made_up_payments"](4000, seed=7), tmp_path / "fraud.onnx"
    example["prepare"](kafka.address, voltdb.address, model, payments)
    pipeline = Pipeline(config={"kafka": kafka.address, "voltdb": voltdb.address, "model": str(model)})
    example["define"](pipeline)
    with Simulation(pipeline, clock=Clock()) as simulation:
        simulation.run_until(lambda: simulation.status().report().records_written == len(payments), "90s")
        simulation.stop()

    stored = pl.DataFrame(voltdb.sql("SELECT * FROM fraud_scores ORDER BY id"))
    features = payments.select(example["FEATURES"]).to_numpy().astype(np.float32)
    (direct,) = onnxruntime.InferenceSession(model).run(None, {"x": features})
    np.testing.assert_allclose(stored["SCORE"], direct[:, 0], atol=1e-6)
    blocked = stored["BLOCKED"] == 1
    assert blocked.filter(payments["fraud"]).mean() > 0.85
    assert blocked.filter(~payments["fraud"]).mean() < 0.01
