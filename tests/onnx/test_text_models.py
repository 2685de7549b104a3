import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from voltray import Pipeline, processors, testing
from voltray.core.batch import Batch
from voltray.core.context import Context

MODEL = "Xenova/all-MiniLM-L6-v2"
TEXTS = [
    "A short one.",
    "word " * 400,
    "",
    "The card was declined twice at the till.",
    "Ünïcödé 日本語",
    "A short two.",
]


def embed(texts, file="onnx/model.onnx", **options):
    options = {"tokenizer": f"hf://{MODEL}", "text": list(texts), "outputs": {"last_hidden_state": "vector"}} | options
    stage = processors.onnx(f"hf://{MODEL}/{file}", **options).validated().open(Context())
    return [row["vector"] for row in stage.apply(Batch.of(pl.DataFrame(texts))).batches[0].rows()]


@pytest.fixture(scope="module")
def alone():
    """Each token's vector, from ONNX Runtime called directly on one text, with no padding."""
    session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()

    def run(text):
        tokens = tokenizer.encode(text, padding=None)
        feed = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
        return session.run(None, {name: np.array([values], np.int64) for name, values in feed.items()})[0][0]

    return run


def test_a_text_is_embedded_as_if_it_stood_alone(alone):
    texts = [*TEXTS, *(" ".join(["more"] * words) for words in range(20, 26))]
    means = np.array([alone(text).mean(axis=0) for text in texts])
    found = embed({"text": texts}, pooling="mean", normalize=True)
    np.testing.assert_allclose(found, means / np.linalg.norm(means, axis=1, keepdims=True), atol=1e-5)


def test_without_pooling_each_real_token_has_a_vector(alone):
    texts = ["one two three four five six seven eight nine", "x", "one two three four five six seven eight"]
    for text, found in zip(texts, embed({"text": texts}), strict=True):
        np.testing.assert_allclose(found, alone(text), atol=1e-4)


def test_two_columns_are_a_pair(alone):
    found = embed({"question": ["Who paid?"], "answer": ["Ann did."]}, pooling="first")
    np.testing.assert_allclose(found[0], alone(("Who paid?", "Ann did."))[0], atol=1e-4)


def test_the_quantised_model_gives_a_text_the_same_vector_in_any_company():
    options = {"file": "onnx/model_quantized.onnx", "pooling": "mean"}
    assert embed({"text": TEXTS}, **options)[0] == embed({"text": TEXTS[:1]}, **options)[0]


def test_the_embeddings_example_finds_each_sentence_its_topic(capfd):
    pipeline = Pipeline()
    runpy.run_path(Path(__file__).parents[2] / "examples/models/embeddings.py")["define"](pipeline)
    testing.run(pipeline, parallelism=1)
    topics = [line.partition(":")[0] for line in capfd.readouterr().out.splitlines()]
    assert topics == ["payments", "delivery", "accounts", "delivery", "payments", "accounts"]
