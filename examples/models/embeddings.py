"""Sorts support messages by topic, with sentence embeddings from Xenova/all-MiniLM-L6-v2.

    voltray run examples/models/embeddings.py

The model, 90 MB, is fetched from the Hugging Face hub on the first run.
"""

import numpy as np
import polars as pl

from voltray import Pipeline, processors, sinks, sources

MODEL = "hf://Xenova/all-MiniLM-L6-v2"
TOPICS = {
    "payments": "a problem with a card payment, a charge or a refund",
    "delivery": "a parcel that is late, lost or damaged in the post",
    "accounts": "trouble signing in to an account, or a forgotten password",
}
MESSAGES = [
    "I was billed twice for one order.",
    "The courier never turned up with my package.",
    "It says my login is wrong, but I know it is right.",
    "The box arrived crushed and a week late.",
    "When do I get my money back?",
    "How can I reset my passcode?",
]


def embedding(column: str):
    return processors.onnx(
        MODEL,
        tokenizer=MODEL,
        text=column,
        outputs={"last_hidden_state": "embedding"},
        pooling="mean",
        normalize=True,
    )


def define(pipeline: Pipeline) -> None:
    (
        pipeline.with_name("topics")
        .consume_from_source(sources.collection([{"text": text} for text in MESSAGES]))
        .process_with(embedding("text"))  # With gpus=1, this stage would run on a GPU node.
        .process_batches(NearestTopic())
        .process_with(lambda message: f"{message['topic']}: {message['text']}")
        .terminate_with_sink(sinks.stdout())
    )


class NearestTopic:
    def open(self) -> None:
        self.vectors = matrix(embedding("text").score(pl.DataFrame({"text": list(TOPICS.values())})))

    def __call__(self, messages: pl.DataFrame) -> pl.DataFrame:
        nearest = (matrix(messages) @ self.vectors.T).argmax(axis=1)
        return messages.select("text", topic=pl.Series(list(TOPICS)).gather(nearest))


def matrix(frame: pl.DataFrame) -> np.ndarray:
    return frame["embedding"].list.to_array(384).to_numpy()
