import re

import numpy as np
import onnxruntime
import polars as pl
import pytest

from voltray import ConfigError, Pipeline, processors, sinks, sources, testing
from voltray.connectors.onnx import model as model_module
from voltray.core.batch import Batch
from voltray.core.context import Context

LINEAR = "linear (float[n, 3] x) => (float[n, 2] y) { y = MatMul(x, w) }"
WEIGHTS = np.array([[1, 0.5], [2, -1], [3, 0.25]], np.float32)


def scored(records, processor, **pool):
    kept, dead = sinks.memory(), sinks.memory()
    stream = Pipeline().on_error(dead_letter=dead).consume_from_source(sources.collection(records))
    testing.run(stream.process_with(processor, **pool).terminate_with_sink(kept), parallelism=1)
    return kept.records, dead.records


def directly(path, **feed):
    return onnxruntime.InferenceSession(path).run(None, feed)


def test_several_inputs_and_outputs_equal_the_runtime_called_directly(export):
    path = export(
        """m (float[n, 3] x, int64[n] bonus, string[n] tag)
          => (float[n, 2] y, int64[n, 1] best, string[n] same, int64[n] twice) {
            y = MatMul(x, w)
            best = ArgMax<axis = 1>(y)
            same = Identity(tag)
            twice = Add(bonus, bonus)
        }""",
        w=WEIGHTS,
    )
    random = np.random.default_rng(1)
    x, bonus = random.normal(size=(9000, 3)), random.integers(0, 99, 9000)
    table = pl.DataFrame({"a": x[:, 0], "rest": x[:, 1:].tolist(), "bonus": bonus, "tag": bonus.astype(str)})
    inputs = {"x": ["a", "rest"], "bonus": "bonus", "tag": "tag"}
    outputs = {"y": ["low", "high"], "best": "best", "same": "echo", "twice": "twice"}
    records, dead = scored(table, processors.onnx(path, inputs=inputs, outputs=outputs))
    y, best, same, twice = directly(path, x=x.astype(np.float32), bonus=bonus, tag=bonus.astype(str).astype(object))
    frame = pl.DataFrame(records)
    assert not dead
    assert frame.columns == [*table.columns, "low", "high", "best", "echo", "twice"]
    np.testing.assert_allclose(frame.select("low", "high").to_numpy(), y, atol=1e-6)
    assert frame.select("best", "echo", "twice").rows() == list(zip(best[:, 0], same, twice, strict=True))


def test_by_default_tensors_and_columns_share_their_names(export):
    records, _ = scored([{"x": [1, 1, 1]}], processors.onnx(export(LINEAR, w=WEIGHTS)))
    assert records == [{"x": [1, 1, 1], "y": [6, -0.25]}]


def test_voltsp_spellings_score_records_that_are_just_lists(export):
    options = {"modelUri": export(LINEAR, w=WEIGHTS).as_uri(), "inputTensorName": "x", "outputTensorNames": ["y"]}
    assert scored([[1.0, 0, 0]], processors.onnx(**options))[0] == [{"value": [1, 0, 0], "y": [1, 0.5]}]


@pytest.mark.parametrize("image", [[[1, 2], [3, 4]], [1, 2, 3, 4]])
def test_nested_and_flat_lists_fill_a_tensor_of_higher_rank(export, image):
    path = export("m (float16[n, 2, 2] x) => (float16[n, 2, 2] y) { y = Transpose<perm = [0, 2, 1]>(x) }")
    assert [record["y"] for record in scored([{"x": image}] * 3, processors.onnx(path))[0]] == [[[1, 3], [2, 4]]] * 3


def test_lists_of_several_lengths_are_not_padded_and_keep_their_order(export):
    path = export(
        "m (float[n, k] x) => (float[n, 1] mean, float[n, k] minus) { mean = ReduceMean(x, axes) minus = Neg(x) }",
        axes=[1],
    )
    lists = [[float(n)] * (1 + n % 4) for n in range(50)]
    records, _ = scored([{"x": each} for each in lists], processors.onnx(path))
    assert records == [{"x": each, "mean": each[0], "minus": [-value for value in each]} for each in lists]


@pytest.mark.parametrize("rows", [1, 4])
def test_a_model_with_a_fixed_batch_size_takes_any_number_of_records(export, rows):
    path = export(LINEAR.replace("[n,", f"[{rows},"), w=WEIGHTS)
    records, _ = scored([{"x": [n, 0, 0]} for n in range(11)], processors.onnx(path))
    assert [record["y"] for record in records] == [[n, n / 2] for n in range(11)]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (None, '"x" is null'),
        ([1, None], "holds a null"),
        ([1, 2, 3], r"shape \[3\] does not fit"),
        ([], "empty list"),
        (["1", "2"], "is String"),
        ([1.5, 2], "would change"),
        ([2**40, 1], "i32|Int32"),
        ([1, 99], "out of"),
    ],
)
def test_a_record_that_does_not_fit_is_dead_lettered_alone(export, bad, reason):
    path = export("m (int32[n, 2] x) => (float[n, 2] y) { y = Gather(table, x) }", table=np.arange(9, dtype=np.float32))
    good = [{"x": [n, 1]} for n in range(9)]
    records, dead = scored([*good[:5], {"x": bad}, *good[5:]], processors.onnx(path))
    assert [record["y"] for record in records] == [record["x"] for record in good]
    assert len(dead) == 1
    assert re.search(reason, dead[0].error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {"X": "a"}}, 'no input "X".*did you mean "x"'),
        ({"inputs": {"x": ["a", "b", "c", "d"]}}, r"4 columns do not fit .*\[any, 3\]"),
        ({"outputs": {"score": "s"}}, 'no output "score"; the choices are y'),
        ({"outputs": {"y": ["a", "b", "c"]}}, "does not fill 3 columns"),
        ({"text": "a"}, "tokenizer and text go together"),
        ({"model_uri": "/nowhere/model.onnx"}, "cannot read /nowhere/model.onnx: No such file"),
        ({"model_uri": __file__}, "cannot load .* as an ONNX model"),
        ({"model_uri": "s3://bucket/model.onnx"}, "give a path, an http"),
    ],
)
def test_a_mistake_is_refused_before_any_record_is_read(export, options, message):
    with pytest.raises(ConfigError, match=message):
        scored([], processors.onnx(**{"model_uri": export(LINEAR, w=WEIGHTS)} | options))


def test_a_dynamically_quantised_model_scores_a_row_alike_beside_large_values(export):
    path = export(
        """m (float[n, 3] x) => (float[n, 3] y) {
            quantised, scale, zero = DynamicQuantizeLinear(x)
            y = DequantizeLinear(quantised, scale, zero)
        }"""
    )
    small, large = [0.1, 0.2, 0.3], [1e6, 0.0, 0.0]

    def first(rows, **options):
        stage = processors.onnx(path, **options).validated().open(Context())
        return stage.apply(Batch.of(pl.DataFrame({"x": rows}))).batches[0].rows()[0]["y"]

    assert first([small, large]) == first([small]) == pytest.approx(small, abs=0.01)
    assert first([small, large], batch_size=2) == [0, 0, 0]


@pytest.mark.parametrize(("options", "pool"), [({"device": "cuda"}, {}), ({}, {"gpus": 1})])
def test_asking_for_a_gpu_without_the_cuda_provider_is_an_error(export, options, pool):
    assert "CUDAExecutionProvider" not in onnxruntime.get_available_providers()
    with pytest.raises(ConfigError, match="no CUDA provider"):
        scored([{"x": [1, 1, 1]}], processors.onnx(export(LINEAR, w=WEIGHTS), **options), **pool)


def test_a_cuda_provider_that_does_not_start_is_an_error(export, monkeypatch):
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    with pytest.warns(UserWarning, match="CUDA"), pytest.raises(ConfigError, match="did not start"):
        scored([{"x": [1, 1, 1]}], processors.onnx(export(LINEAR, w=WEIGHTS), device="cuda"))


def test_overlapped_calls_keep_the_order_of_the_records(export, monkeypatch):
    monkeypatch.setattr(model_module, "_CUDA", "CPUExecutionProvider")
    processor = processors.onnx(export(LINEAR, w=WEIGHTS), device="cuda", batch_size=7)
    with pytest.warns(UserWarning, match="Duplicate provider"):
        records, _ = scored([{"x": [n, 0, 0]} for n in range(500)], processor)
    assert [record["y"][0] for record in records] == list(range(500))
