"""Turns texts into the inputs of a transformer, in groups of like length."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import polars as pl

from voltray.connectors.onnx.tensors import Port, Tensor
from voltray.core.chunk import Indices
from voltray.core.errors import ConfigError

TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_USUAL_MOST_TOKENS = 512
_MOST_PADDING = 1.2


class Tokens:
    """A batch's tokens, end to end."""

    def __init__(self, ids: list[Tensor], types: list[Tensor] | None) -> None:
        self.lengths = np.fromiter(map(len, ids), np.int64, len(ids))
        if not self.lengths.all():
            raise ValueError("the text has no tokens")
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.ids = np.concatenate(ids)
        self.types = None if types is None else np.concatenate(types)


class Tokenizer:
    def __init__(self, file: Path, ports: Mapping[str, Port], most_tokens: int | None, threads: int) -> None:
        import tokenizers

        if "input_ids" not in ports:
            raise ConfigError('with a tokenizer, the model must have an input "input_ids"')
        tokenizers.set_max_threads(threads)
        self._ports = ports
        self._fixed_length = ports["input_ids"].width
        try:
            editable = tokenizers.Tokenizer.from_file(str(file))
            own = editable.truncation.max_length if editable.truncation else _USUAL_MOST_TOKENS
            limit = most_tokens or own
            editable.truncation = tokenizers.Truncation(min(limit, self._fixed_length or limit))
            self._pad_id = editable.padding.pad_id if editable.padding else 0
            editable.padding = None
            self._compiled = editable.compile()
        except ValueError as error:
            raise ConfigError(f"{file.name} is not a tokenizer.json: {error}") from None

    def encode(self, texts: pl.DataFrame) -> Tokens:
        """One column of texts, or two for pairs."""
        for column in texts:
            if column.dtype != pl.String:
                raise TypeError(f'"{column.name}" is {column.dtype}, not text')
        encodings = self._compiled.encode_batch(texts.rows() if texts.width > 1 else texts.to_series().to_list())
        types = [np.asarray(each.type_ids) for each in encodings] if "token_type_ids" in self._ports else None
        return Tokens([np.asarray(each.ids) for each in encodings], types)

    def groups(self, tokens: Tokens, most_rows: int, most_tokens: int) -> Iterator[Indices]:
        """Rows of like length. Without a mask, padding would change the answer, so only equal lengths go together."""
        order = np.argsort(tokens.lengths, kind="stable")
        lengths = tokens.lengths[order]
        slack = _MOST_PADDING if "attention_mask" in self._ports else 1
        start = 0
        while start < len(order):
            alike = int(np.searchsorted(lengths, lengths[start] * slack, side="right"))
            end = min(alike, start + max(1, min(most_rows, most_tokens // int(lengths[start]))))
            yield order[start:end]
            start = end

    def feed(self, tokens: Tokens, rows: Indices) -> tuple[dict[str, Tensor], Tensor]:
        """The model's inputs for these rows, and which of their places hold a real token."""
        lengths = tokens.lengths[rows]
        places = np.arange(self._fixed_length or lengths.max())
        mask = places < lengths[:, None]
        sources = np.where(mask, tokens.starts[rows, None] + places, 0)
        made = {
            "input_ids": np.where(mask, tokens.ids[sources], self._pad_id),
            "attention_mask": mask,
            "position_ids": places * mask,
        }
        if tokens.types is not None:
            made["token_type_ids"] = tokens.types[sources] * mask
        return {name: made[name].astype(port.dtype) for name, port in self._ports.items()}, mask
