"""Scores card payments from Kafka with a model, and keeps the scores in VoltDB.

    voltray sandbox                                  # in another terminal
    python examples/models/fraud.py                  # trains and exports the model, and sends made-up payments
    voltray run examples/models/fraud.py

Training needs the `onnx` package. Train again while the pipeline runs, and it takes up the new model within a minute.
"""

from pathlib import Path

import numpy as np
import polars as pl

from voltray import Pipeline, col, processors, resources, sinks, sources

KAFKA, VOLTDB, MODEL = "localhost:9092", "localhost:21212", "fraud.onnx"
FEATURES = ["amount", "km_from_home", "payments_in_last_hour", "hour"]
SCHEMA = {"id": pl.Int64, "card": pl.Int64, **dict.fromkeys(FEATURES, pl.Float64)}
TABLE = """
CREATE TABLE fraud_scores (id BIGINT NOT NULL PRIMARY KEY, card BIGINT, amount FLOAT, score FLOAT, blocked TINYINT);
PARTITION TABLE fraud_scores ON COLUMN id;
"""


def define(pipeline: Pipeline) -> None:
    setting = pipeline.config.get
    payments = sources.kafka(
        "payments", bootstrap_servers=setting("kafka", KAFKA), group_id="fraud", format="json", schema=SCHEMA
    )
    database = resources.voltdb(servers=setting("voltdb", VOLTDB))
    (
        pipeline.with_name("fraud")
        .consume_from_source(payments)
        .process_with(processors.onnx(setting("model", MODEL), inputs={"x": FEATURES}, outputs={"p": "score"}))
        .select("id", "card", "amount", "score", blocked=(col("score") > 0.5).cast(pl.Int8))
        # An upsert by the payment's id makes a replay harmless.
        .terminate_with_sink(sinks.voltdb_bulk_insert("fraud_scores", operation="upsert", resource=database))
    )


def made_up_payments(count: int, seed: int) -> pl.DataFrame:
    """One in twenty is fraud, which tends to be larger, further away, more hurried, and at night."""
    random = np.random.default_rng(seed)
    fraud = random.random(count) < 0.05
    return pl.DataFrame(
        {
            "id": np.arange(count),
            "card": random.integers(0, 1000, count),
            "amount": random.lognormal(3.3 + 1.5 * fraud, 0.8).round(2),
            "km_from_home": random.exponential(10 + 200 * fraud).round(1),
            "payments_in_last_hour": random.poisson(0.5 + 3 * fraud),
            "hour": (random.normal(14 - 10 * fraud, 4) % 24).round(),
            "fraud": fraud,
        }
    )


def train(path: Path) -> None:
    """Fit a network with one hidden layer by gradient descent, and export it with its scaling."""
    import onnx

    history = made_up_payments(5000, seed=1)
    features, labels = history.select(FEATURES).to_numpy(), history.select("fraud").to_numpy()
    mean, spread = features.mean(axis=0), features.std(axis=0)
    x, random = (features - mean) / spread, np.random.default_rng(0)
    w1, b1, w2, b2 = random.normal(0, 0.5, (4, 16)), np.zeros(16), random.normal(0, 0.5, (16, 1)), np.zeros(1)
    for _ in range(300):
        hidden = np.maximum(x @ w1 + b1, 0)
        error = (1 / (1 + np.exp(-(hidden @ w2 + b2))) - labels) / len(x)
        hidden_error = error @ w2.T * (hidden > 0)
        w2, b2 = w2 - hidden.T @ error, b2 - error.sum(axis=0)
        w1, b1 = w1 - x.T @ hidden_error, b1 - hidden_error.sum(axis=0)
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21]>
        fraud (float[n, 4] x) => (float[n, 1] p) {
            centred = Sub(x, mean)
            scaled = Div(centred, spread)
            summed = Gemm(scaled, w1, b1)
            hidden = Relu(summed)
            logit = Gemm(hidden, w2, b2)
            p = Sigmoid(logit)
        }"""
    )
    for name, values in {"mean": mean, "spread": spread, "w1": w1, "b1": b1, "w2": w2, "b2": b2}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    # A running pipeline must never see half a file.
    onnx.save(model, path.with_suffix(".partial"), "protobuf")
    path.with_suffix(".partial").replace(path)


def prepare(kafka: str, voltdb: str, model: Path, payments: pl.DataFrame) -> None:
    from voltray.sandbox.kafka import KafkaTopics
    from voltray.sandbox.voltdb import call

    train(model)
    if "FRAUD_SCORES" not in (table["TABLE_NAME"] for table in call(voltdb, "@SystemCatalog", "TABLES")):
        call(voltdb, "@AdHoc", TABLE)
    topics = KafkaTopics(kafka)
    topics.send(topics.create_topic("payments", partitions=2), payments.drop("fraud").iter_rows(named=True))


if __name__ == "__main__":
    prepare(KAFKA, VOLTDB, Path(MODEL), made_up_payments(100_000, seed=2))
