"""The `onnx` processor."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import polars as pl
from pydantic import AfterValidator, AliasChoices, Field, field_validator, model_validator

from voltray.connectors.onnx.locations import Fetcher, complete, shown
from voltray.connectors.onnx.model import Files, Model, Unloadable
from voltray.core.batch import Batch, Rejection, Result
from voltray.core.context import Context, log
from voltray.core.errors import ConfigError, summary
from voltray.core.expressions import Evaluator
from voltray.core.options import REQUIRED, Options
from voltray.core.stages import Processor, Stage
from voltray.core.values import AnyCase, Duration, Names, seconds

ModelUri = Annotated[str | Path, AfterValidator(lambda uri: complete(uri, "onnx/model.onnx"))]
TokenizerUri = Annotated[str | Path, AfterValidator(lambda uri: complete(uri, "tokenizer.json"))]


class Cache(Options):
    directory: Path | None = Field(
        default=None, description="Where each node keeps downloads; by default the user's cache."
    )


class OnnxProcessor(Processor):
    """Add an ONNX model's outputs to each record, as columns. A record that does not fit the model is a bad record."""

    model_uri: ModelUri = Field(
        default=REQUIRED,
        kw_only=False,
        description="A path on the driver, an http(s) URL, or `hf://owner/model[@revision][/file]`.",
    )
    inputs: Mapping[str, Names] | None = Field(
        default=None, description="For each input tensor, its columns in order; by default the column of its name."
    )
    input_tensor_name: str | None = Field(default=None, description="The one input, where each record is just a list.")
    outputs: Mapping[str, Names] | None = Field(
        default=None,
        validation_alias=AliasChoices("outputs", "outputTensorNames"),
        description="For each output tensor wanted, a new column, or one for each of its values; by default all.",
    )
    tokenizer: TokenizerUri | None = Field(default=None, description="Where a text model's tokenizer.json is.")
    text: Names = Field(default=(), max_length=2, description="The column to tokenize, or two for pairs of texts.")
    max_tokens: int | None = Field(
        default=None, gt=0, description="Longer texts are cut; by default at the tokenizer's own limit, else 512."
    )
    pooling: Annotated[Literal["mean", "first"], AnyCase] | None = Field(
        default=None, description="Makes one vector of an output that has one for each token."
    )
    normalize: bool = Field(default=False, description="Scale each output vector to length 1.")
    device: Annotated[Literal["cpu", "cuda"], AnyCase] | None = Field(
        default=None, description="By default cuda if the stage was given gpus, and else cpu."
    )
    threads: int | None = Field(default=None, gt=0, description="By default the actor's share of the cores.")
    batch_size: int | None = Field(
        default=None,
        gt=0,
        description="The most records in one call of the model. By default it follows their size, and is 1 for a "
        "dynamically quantised model, whose answers otherwise depend on the batch.",
    )
    reload_interval: Duration | None = Field(
        default="1m", description="How often to look for a new model; None never does."
    )
    session_options: Mapping[str, str] = Field(default={}, description="ONNX Runtime's session configuration entries.")
    cache: Cache = Field(default_factory=lambda: Cache().validated(), description="For models that are downloaded.")
    print_download_progress: bool = Field(default=False, description="Log how far a download from a URL has come.")

    @field_validator("outputs", mode="before")
    @classmethod
    def _under_their_own_names(cls, outputs: Any) -> Any:
        names = [outputs] if isinstance(outputs, str) else outputs
        return {name: [name] for name in names} if isinstance(names, list | tuple) else outputs

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.tokenizer) != bool(self.text):
            raise ValueError("tokenizer and text go together")
        if not self.tokenizer and (self.pooling or self.max_tokens):
            raise ValueError("pooling and max_tokens need a tokenizer")
        if self.inputs and self.input_tensor_name:
            raise ValueError("give inputs or input_tensor_name, not both")
        made = [name for names in (self.outputs or {}).values() for name in names]
        if len(set(made)) < len(made):
            raise ValueError("outputs names a column twice")
        return self

    @property
    def repeatable(self) -> bool:  # type: ignore[override]
        return self.reload_interval is None

    def on_gpu(self, context: Context) -> bool:
        return self.device == "cuda" or (self.device is None and context.gpus > 0)

    def files(self, context: Context) -> Files:
        return Files.fetch(self, Fetcher(context, self.cache.directory, self.print_download_progress))

    def check(self, context: Context) -> None:
        """The driver may have no GPU, so it tries the model on its CPU."""
        try:
            Model(self, self.files(context), 1, gpu=False, optimise=False)
        except ConfigError as error:
            if not (isinstance(error, Unloadable) and self.on_gpu(context)):
                raise ConfigError(f"{context.stage}: {error}") from None

    def open(self, context: Context) -> Stage:
        return _Scorer(self, context)

    def score(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Load the model, and add its outputs to one frame, outside any pipeline."""
        options, context = self.validated(), Context()
        model = Model(options, options.files(context), options.threads or 1, options.on_gpu(context))
        return frame.with_columns(model.score(frame.select(model.columns)))


class _Scorer(Stage):
    """A new model is fetched and loaded on another thread, and takes over between two batches."""

    def __init__(self, options: OnnxProcessor, context: Context) -> None:
        self._options = options
        self._context = context
        files = options.files(context)
        self._version = files.version
        self._current = self._load(files)
        self._looked_at = context.clock.monotonic()
        self._looking: threading.Thread | None = None

    def _load(self, files: Files) -> tuple[Model, Evaluator]:
        options, context = self._options, self._context
        model = Model(options, files, options.threads or context.threads, options.on_gpu(context))
        return model, Evaluator([pl.col(name) for name in model.columns])

    def apply(self, batch: Batch) -> Batch | Result:
        self._look_for_new_model()
        model, evaluator = self._current
        framed = batch.with_data(batch.frame())
        inputs = evaluator.select(framed)
        rejections: dict[int, Rejection] = {}
        for column in inputs:
            for row in np.flatnonzero(column.is_null().to_numpy()).tolist() if column.has_nulls() else ():
                rejections.setdefault(row, Rejection(row, f'"{column.name}" is null, which the model cannot take'))
        result = Result(rejected=[(batch, [rejections[row] for row in sorted(rejections)])])
        if rejections:
            framed = framed.without(list(rejections))
            inputs = inputs.drop_nulls()
        if len(framed):
            began = self._context.clock.monotonic()
            scores = model.score(inputs)
            self._context.observe("model_seconds", self._context.clock.monotonic() - began)
            result.add(framed.with_data(framed.frame().with_columns(scores)))
        return result

    def _look_for_new_model(self) -> None:
        interval, now = self._options.reload_interval, self._context.clock.monotonic()
        if (
            interval is None
            or now - self._looked_at < seconds(interval)
            or (self._looking and self._looking.is_alive())
        ):
            return
        self._looked_at = now
        self._looking = threading.Thread(target=self._reload, name="reload model", daemon=True)
        self._looking.start()

    def _reload(self) -> None:
        context, uri = self._context, shown(str(self._options.model_uri))
        try:
            files = self._options.files(context)
            if files.version == self._version:
                return
            self._version = files.version
            self._current = self._load(files)
        except Exception as error:
            context.count("model_reload_failures")
            log.warning("%s: keeping the model in use: %s", context.stage, summary(error))
        else:
            context.count("model_reloads")
            log.info("%s: now using a new version of %s", context.stage, uri)
