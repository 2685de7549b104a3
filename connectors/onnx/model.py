"""A loaded model, which makes new columns from a frame."""

from __future__ import annotations

import mmap
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnxruntime
import polars as pl

from voltray.connectors.onnx.locations import Fetcher, beside, shown
from voltray.connectors.onnx.tensors import Port, Tensor, to_column, to_tensor
from voltray.connectors.onnx.text import TOKEN_INPUTS, Tokenizer
from voltray.core.chunk import Indices
from voltray.core.errors import ConfigError, VoltrayError, suggestion

if TYPE_CHECKING:
    from voltray.connectors.onnx.processor import OnnxProcessor

_CUDA = "CUDAExecutionProvider"
_MOST_ROWS = 4096
_MOST_INPUT_BYTES = {False: 4 * 2**20, True: 32 * 2**20}
_MOST_TOKENS = {False: 1024, True: 16_384}
"""For one call, on a CPU and on a GPU."""
_GPU_FAILURE = re.compile(r"(CUDA|CUDNN|CUBLAS) (failure|error)")
# Protocol Buffers keep texts as they are, so a model can be searched for these without being parsed.
_DYNAMIC_QUANTISATION = re.compile(rb"DynamicQuantize(Linear|MatMul|LSTM)")
_WEIGHTS_FILE = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")


class Files(NamedTuple):
    """Local copies of all that a model needs."""

    model: Path
    tokenizer: Path | None
    version: tuple[Any, ...]
    """Changes when any of the files does."""
    scales_by_batch: bool

    @classmethod
    def fetch(cls, options: OnnxProcessor, fetcher: Fetcher) -> Files:
        uri = str(options.model_uri)
        model = fetcher.fetch(uri)
        version = [_version(model)]
        if not model.stat().st_size:
            raise ConfigError(f"{shown(uri)} is empty")
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            scales_by_batch = bool(_DYNAMIC_QUANTISATION.search(content))
            weights = {
                content[at.end() : at.end() + at[1][0]].decode(errors="replace")
                for at in _WEIGHTS_FILE.finditer(content)
            }
        for name in sorted(weights):
            if Path(name).name != name:
                raise ConfigError(f'{shown(uri)} keeps weights in "{name}"; they must be in files right beside it')
            version.append(_version(fetcher.fetch(beside(uri, name))))
        tokenizer = fetcher.fetch(str(options.tokenizer)) if options.tokenizer else None
        return cls(model, tokenizer, (*version, tokenizer and _version(tokenizer)), scales_by_batch)


def _version(path: Path) -> tuple[Any, ...]:
    status = path.stat()
    return path.resolve(), status.st_size, status.st_mtime_ns


class Unloadable(ConfigError):
    """ONNX Runtime refuses the model, at least on this device."""


def _session(options: OnnxProcessor, file: Path, threads: int, gpu: bool, optimise: bool) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.inter_op_num_threads = 1
    settings.log_severity_level = 4  # Errors reach us as exceptions.
    if not optimise:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Threads that spin between batches would take the cores of the actors beside this one.
    for key, value in {"session.force_spinning_stop": "1", **options.session_options}.items():
        settings.add_session_config_entry(key, value)
    if gpu:
        if _CUDA not in onnxruntime.get_available_providers():
            raise ConfigError(
                "a GPU was asked for, but this ONNX Runtime has no CUDA provider: on the GPU nodes, install voltray "
                'with the "onnx-gpu" extra in place of "onnx"; or give device="cpu"'
            )
        onnxruntime.preload_dlls()
    try:
        providers = [_CUDA, "CPUExecutionProvider"] if gpu else ["CPUExecutionProvider"]
        session = onnxruntime.InferenceSession(file, settings, providers, enable_fallback=False)
    except Exception as error:
        raise Unloadable(f"cannot load {shown(str(options.model_uri))} as an ONNX model: {error}") from None
    session.disable_fallback()
    if gpu and _CUDA not in session.get_providers():
        raise ConfigError("a GPU was asked for, but the CUDA provider did not start: check the driver, CUDA and cuDNN")
    return session


class _Call(NamedTuple):
    """One run of the model."""

    rows: Indices
    feed: dict[str, Tensor]
    mask: Tensor | None = None


class Model:
    """Raises a `ConfigError` if the options do not fit the model's inputs and outputs."""

    def __init__(self, options: OnnxProcessor, files: Files, threads: int, gpu: bool, optimise: bool = True) -> None:
        self._options = options
        self._gpu = gpu
        self._session = _session(options, files.model, threads, gpu, optimise)
        ports = {each.name: Port.of(each) for each in self._session.get_inputs()}
        given = {options.input_tensor_name: ["value"]} if options.input_tensor_name else options.inputs
        self._tokenizer = None
        from_text = {}
        if files.tokenizer:
            from_text = {name: port for name, port in ports.items() if name in TOKEN_INPUTS}
            self._tokenizer = Tokenizer(files.tokenizer, from_text, options.max_tokens, threads)
        self._inputs = _bind_inputs({name: port for name, port in ports.items() if name not in from_text}, given)
        self._outputs = _bind_outputs(self._session.get_outputs(), options, self._by_token)
        self._output_names = [port.name for port in self._outputs]
        self._fixed_rows = next((port.shape[0] for port in ports.values() if port.shape and port.shape[0]), None)
        # Such a model takes its scale from the whole batch, so one record's answer would depend on its neighbours.
        self._most_rows = options.batch_size or (1 if files.scales_by_batch else _MOST_ROWS)
        self._most_rows = min(self._most_rows, self._fixed_rows or self._most_rows)
        self.columns = list(dict.fromkeys([*options.text, *(name for each in self._inputs.values() for name in each)]))

    def _by_token(self, port: Port) -> bool:
        """Whether an output has a row for each token."""
        tokens = self._tokenizer
        return tokens is not None and len(port.shape) > 1 and (port.shape[1] is None or len(port.shape) > 2)

    def score(self, frame: pl.DataFrame) -> list[pl.Series]:
        """The new columns for a frame of `columns`. Raises if any record is bad."""
        calls = list(self._calls(frame))
        if self._gpu and len(calls) > 1:
            # Each run in flight has a CUDA stream of its own, so one copies while the other computes.
            with ThreadPoolExecutor(2) as lanes:
                results = list(lanes.map(self._run, calls))
        else:
            results = list(map(self._run, calls))
        order = np.concatenate([call.rows for call in calls])
        back = np.argsort(order) if (np.diff(order) < 0).any() else None
        columns = []
        for (port, names), parts in zip(self._outputs.items(), zip(*results, strict=True), strict=True):
            columns += self._columns(port, names, parts, calls)
        return columns if back is None else [column.gather(back) for column in columns]

    def _calls(self, frame: pl.DataFrame) -> Iterator[_Call]:
        """Lists of different lengths go in different calls, since padding them would change the answer."""
        lists = [name for name, dtype in frame.schema.items() if isinstance(dtype, pl.List)]
        shapes = frame.select(pl.col(lists).list.len())
        if not lists or shapes.n_unique() == 1:
            yield from self._calls_of_one_shape(frame, np.arange(frame.height))
            return
        for group in shapes.with_row_index("<row>").partition_by(lists):
            yield from self._calls_of_one_shape(frame[group["<row>"]], group["<row>"].to_numpy().astype(np.int64))

    def _calls_of_one_shape(self, frame: pl.DataFrame, rows: Indices) -> Iterator[_Call]:
        tensors = {port.name: to_tensor(frame, names, port) for port, names in self._inputs.items()}
        if tokenizer := self._tokenizer:
            tokens = tokenizer.encode(frame.select(self._options.text))
            most_tokens = 2**62 if self._options.batch_size else _MOST_TOKENS[self._gpu]
            for group in tokenizer.groups(tokens, self._most_rows, most_tokens):
                feed, mask = tokenizer.feed(tokens, group)
                yield _Call(rows[group], feed | {name: tensor[group] for name, tensor in tensors.items()}, mask)
            return
        step = self._most_rows
        if not self._options.batch_size:
            row_bytes = sum(tensor.nbytes for tensor in tensors.values()) // len(rows)
            step = max(1, min(step, _MOST_INPUT_BYTES[self._gpu] // max(1, row_bytes)))
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            yield _Call(rows[part], {name: tensor[part] for name, tensor in tensors.items()})

    def _run(self, call: _Call) -> list[Tensor]:
        count, feed = len(call.rows), call.feed
        fed = self._fixed_rows or count
        if fed > count:
            feed = {name: tensor[np.minimum(np.arange(fed), count - 1)] for name, tensor in feed.items()}
        try:
            tensors: list[Tensor] = self._session.run(self._output_names, feed)
        except Exception as error:
            if self._gpu and _GPU_FAILURE.search(str(error)):
                raise VoltrayError(f"the GPU has failed: {error}") from None
            raise
        results = []
        for port, tensor in zip(self._outputs, tensors, strict=True):
            if not tensor.ndim or len(tensor) != fed:
                raise ConfigError(f"the output {port} came with shape {list(tensor.shape)} for {fed} records")
            results.append(self._pooled(tensor[:count], call.mask) if self._by_token(port) else tensor[:count])
        return results

    def _pooled(self, tensor: Tensor, mask: Any) -> Tensor:
        if self._options.pooling == "first":
            return tensor[:, 0].copy()
        if self._options.pooling is None:
            return np.asarray(tensor[mask])
        weights = (mask / mask.sum(axis=1, keepdims=True)).astype(np.float32)
        return np.asarray((weights[:, None] @ tensor.reshape(*mask.shape, -1)).reshape(len(mask), *tensor.shape[2:]))

    def _columns(
        self, port: Port, names: Sequence[str], parts: Sequence[Tensor], calls: list[_Call]
    ) -> list[pl.Series]:
        finish: Callable[[Tensor], Tensor] = _unit_length if self._options.normalize else lambda tensor: tensor
        if self._by_token(port) and self._options.pooling is None:
            lengths = np.concatenate([call.mask.sum(axis=1) for call in calls if call.mask is not None])
            return [to_column(finish(np.concatenate(parts)), lengths).alias(names[0])]
        runs = [finish(np.concatenate(list(run))) for _, run in groupby(parts, key=lambda part: part.shape[1:])]
        if len(names) == 1 and port.width != 1:
            return [pl.concat(map(to_column, runs)).alias(names[0])]
        if any(run.size != len(run) * len(names) for run in runs):
            raise ConfigError(f"the output {port} does not have {len(names)} values for each record")
        table = np.concatenate([run.reshape(len(run), -1) for run in runs])
        return [to_column(table[:, place]).alias(name) for place, name in enumerate(names)]


def _unit_length(tensor: Tensor) -> Tensor:
    if tensor.ndim < 2 or tensor.dtype.kind != "f":
        return tensor
    return np.asarray(tensor / np.maximum(np.linalg.norm(tensor, axis=-1, keepdims=True), 1e-12))


def _bind_inputs(ports: dict[str, Port], given: Any) -> dict[Port, Sequence[str]]:
    if unknown := [name for name in given or () if name not in ports]:
        raise ConfigError(f'the model has no input "{unknown[0]}" for columns to fill{suggestion(unknown[0], ports)}')
    if given and (missing := [port for name, port in ports.items() if name not in given]):
        raise ConfigError(f"inputs gives no columns for the model's input {missing[0]}")
    bound = {port: given[name] if given else [name] for name, port in ports.items()}
    for port, columns in bound.items():
        if not columns or len(columns) > (port.width or len(columns)):
            raise ConfigError(f"{len(columns)} columns do not fit the model's input {port}")
    return bound


def _bind_outputs(declared: Any, options: OnnxProcessor, by_token: Callable[[Port], bool]) -> dict[Port, Sequence[str]]:
    by_name = {each.name: each for each in declared}
    bound = {}
    for name, columns in (options.outputs or {name: [name] for name in by_name}).items():
        if name not in by_name:
            raise ConfigError(f'the model has no output "{name}"{suggestion(name, by_name)}')
        port = Port.of(by_name[name])
        if not columns or (len(columns) > 1 and (by_token(port) or port.width not in (None, len(columns)))):
            raise ConfigError(f"the output {port} does not fill {len(columns)} columns")
        bound[port] = columns
    return bound
