"""JavaScript on V8. Records cross to it as JSON, a batch at a time."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, Self

import msgspec
import numpy as np
from py_mini_racer import JSEvalException, JSTimeoutException, MiniRacer
from pydantic import Field, model_validator

from voltray.core.batch import Batch, Rejection, Result
from voltray.core.context import Context
from voltray.core.formats.json import encode_json_value
from voltray.core.isolate import each
from voltray.core.options import REQUIRED
from voltray.core.processors.functions import FunctionProcessor, split
from voltray.core.records import Record, SendTo
from voltray.core.stages import Processor, Stage
from voltray.core.values import Duration, seconds

_DEFAULT_TIMEOUT = "10s"
_ARROW_FUNCTION = re.compile(r"\s*(?:\w+|\([\w, ]*\)) *=>")

# Runs before the user's script. What JSON cannot carry travels as ["kind", ...] beside the plain values.
_RUNTIME = r"""
(() => {
  class Bytes extends Uint8Array {
    toString() { return decodeURIComponent(this.toHex().replace(/../g, "%$&")); }
  }
  class Record {
    constructor(value, key, headers, timestamp, topic, partition, offset) {
      this.value = value; this.key = key; this.headers = headers; this.timestamp = timestamp;
      this.topic = topic; this.partition = partition; this.offset = offset;
    }
    getValue() { return this.value; }
    getKey() { return this.key; }
    getHeaders() { return this.headers; }
    getTimestamp() { return this.timestamp; }
    getTopic() { return this.topic; }
    getPartition() { return this.partition; }
    getOffset() { return this.offset; }
  }
  class SendTo { constructor(sink, record) { this.sink = sink; this.record = record; } }
  let printed = [];
  const print = (...parts) => { printed.push(parts.map(p => typeof p == "string" ? p : JSON.stringify(p)).join(" ")); };
  Object.assign(globalThis, {
    Record, print, sendTo: (sink, record) => new SendTo(sink, record),
    console: { log: print, info: print, warn: print, error: print, debug: print },
  });
  BigInt.prototype.toJSON = function () { return JSON.rawJSON(String(this)); };
  Uint8Array.prototype.toJSON = function () { return this.toBase64(); };

  // A whole number that a double would round becomes a BigInt.
  const exact = (_, value, { source }) =>
    typeof value == "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(source) ? BigInt(source) : value;
  const parse = text => /[:,[]-?\d{16}/.test(text) ? JSON.parse(text, exact) : JSON.parse(text);
  const unpack = v => !Array.isArray(v) ? v
    : v[0] == "plain" ? v[1]
    : v[0] == "bytes" ? new Bytes(Uint8Array.fromBase64(v[1]).buffer)
    : new Record(unpack(v[1]), unpack(v[2]), v[3] && v[3].map(([n, h]) => [n, unpack(h)]), v[4], v[5], v[6], v[7]);
  const isSpecial = v => v instanceof Record || v instanceof Uint8Array || v instanceof SendTo;
  const isOpaque = v => v instanceof Promise || v instanceof Map || v instanceof Set || typeof v == "function";
  const pack = v => v instanceof Uint8Array ? ["bytes", v]
    : v instanceof SendTo ? ["send", v.sink, pack(v.record)]
    : v instanceof Record ? ["record", pack(v.value), pack(v.key), v.headers?.map(([n, h]) => [n, pack(h)]),
                             v.timestamp, v.topic, v.partition, v.offset]
    : ["plain", v];

  return (text, packed, use) => {
    const inputs = parse(text), outputs = [], others = [];
    for (let i = 0; i < inputs.length; i++) {
      let output = null;
      try {
        const input = inputs[i];
        const result = use == "call" ? process(...input.map(unpack)) : process(packed ? unpack(input) : input);
        if (use == "filter") output = Boolean(result);
        else if (use == "flat_map") {
          if (typeof result == "string") throw new TypeError("a flatMap script returns or yields records, not text");
          others.push([i, ["list", [...result ?? []].map(pack)]]);
        }
        else if (isSpecial(result)) others.push([i, pack(result)]);
        else if (isOpaque(result))
          throw new TypeError(`the script returned a ${result.constructor.name}, which is not a record`);
        else output = result;
      } catch (error) {
        others.push([i, ["error", String(error)]]);
      }
      outputs.push(output);
    }
    return JSON.stringify([outputs, others, printed.splice(0)]);
  };
})()
"""


class ScriptError(Exception):
    """The script threw, or did not return in time."""


class _Engine:
    def __init__(self, script: str, timeout: float) -> None:
        self._v8 = MiniRacer()
        self._timeout = timeout
        self._run: Any = self._v8.eval(_RUNTIME)
        try:
            self._v8.eval(f"const process = {script}" if _ARROW_FUNCTION.match(script) else script, timeout_sec=timeout)
            if self._v8.eval("typeof process") != "function":
                raise ValueError("the script must define function process(input)")
        except JSEvalException as error:
            self.close()
            first_line = str(error).strip().splitlines()[0].replace("<anonymous>:", "line ")
            raise ValueError(f"the script does not load: {first_line}") from None

    def parameters(self) -> Any:
        return self._v8.eval("process.length")

    def run(self, inputs: list[Any], use: str) -> tuple[list[Any], list[Rejection]]:
        """A result for each input, and why some have none."""
        packed = use != "call" and bool({Record, bytes} & set(map(type, inputs)))
        text = encode_json_value(list(map(_packed, inputs)) if packed else inputs).decode()
        try:
            answer = self._run(text, packed, use, timeout_sec=self._timeout)
        except JSTimeoutException:
            raise ScriptError(f"the script did not return within {self._timeout:g} s") from None
        outputs, others, printed = msgspec.json.decode(answer)
        for line in printed:
            print(line)
        rejections = []
        for row, other in others:
            if other[0] == "error":
                rejections.append(Rejection(row, ScriptError(other[1])))
            else:
                outputs[row] = _unpacked(other, inputs[row])
        return outputs, rejections

    def close(self) -> None:
        self._v8.close()


def _packed(value: Any) -> Any:
    if type(value) is Record:
        headers = value.headers and [(name, _packed(header)) for name, header in value.headers]
        parts = value.timestamp, value.topic, value.partition, value.offset
        return "record", _packed(value.value), _packed(value.key), headers, *parts
    if value is None or type(value) in (str, dict):
        return value
    return "bytes" if type(value) is bytes else "plain", value


def _unpacked(packed: list[Any], cause: Any) -> Any:
    match packed:
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["send", sink, record]:
            return SendTo(sink, _unpacked(record, cause))
        case ["list", records]:
            return [_unpacked(record, cause) for record in records]
        case ["record", value, key, headers, *parts]:
            headers = headers and [(name, _unpacked(header, cause)) for name, header in headers]
            record = Record(_unpacked(value, cause), _unpacked(key, cause), headers, *parts)
            return record.replace(origin=cause.origin) if type(cause) is Record else record
    return packed[1]


class ScriptFunction:
    """A script as the value of an option that takes a function. Each process starts its own V8, on first use."""

    __name__ = "javascript"

    def __init__(self, script: str) -> None:
        self._script = script

    def __reduce__(self) -> tuple[Any, ...]:
        return ScriptFunction, (self._script,)

    @cached_property
    def _engine(self) -> _Engine:
        return _Engine(self._script, seconds(_DEFAULT_TIMEOUT))

    def __call__(self, *arguments: Any) -> Any:
        return self._results([list(map(_packed, arguments))], "call")[0]

    def call_each(self, rows: list[Any]) -> list[Any]:
        return self._results(rows, "map")

    def try_each(self, rows: list[Any]) -> tuple[list[Any], list[Rejection]]:
        """Serves `isolate.each`."""
        try:
            outputs, rejections = self._engine.run(rows, "map")
        except (ScriptError, JSEvalException, TypeError, ValueError):
            # Some record ran out of time or cannot cross, and only single calls can tell which.
            return each(self.__call__, rows)
        bad = {rejection.row for rejection in rejections}
        return [output for row, output in enumerate(outputs) if row not in bad], rejections

    def _results(self, inputs: list[Any], use: str) -> list[Any]:
        outputs, rejections = self._engine.run(inputs, use)
        if rejections:
            raise ScriptError(str(rejections[0].error))
        return outputs


def _check(script: str, most_parameters: int | None) -> None:
    engine = _Engine(script, seconds(_DEFAULT_TIMEOUT))
    parameters = engine.parameters()
    engine.close()
    if most_parameters is not None and parameters > most_parameters:
        raise ValueError(f"process is given {most_parameters} argument, and the script's takes {parameters}")


class JavascriptProcessor(Processor):
    """Replace each record by what a script's `process(input)` returns; null drops it, and a throw makes it bad.

    Times, decimals and nested bytes reach the script as JSON writes them, and whole numbers past 2^53 as `BigInt`.
    The script has no access to files or the network.
    """

    script: str = Field(default=REQUIRED, kw_only=False, description="Defines `process`, or is an arrow function.")
    use: Literal["map", "flat_map", "filter", "split"] = Field(
        default="map", description="Whether the result is a record, a list of records, or a verdict."
    )
    timeout: Duration = Field(
        default=_DEFAULT_TIMEOUT, description="A batch that takes longer is split; a single record that does is bad."
    )

    @model_validator(mode="after")
    def _loads(self) -> Self:
        _check(self.script, 1)
        return self

    @staticmethod
    def function_of(script: str) -> Callable[..., Any]:
        """Raises a `ValueError` if the script does not load."""
        _check(script, None)
        return ScriptFunction(script)

    def open(self, context: Context) -> Stage:
        return _ScriptStage(self, context)


def _same(result: Any) -> Any:
    return result


class _ScriptStage(Stage):
    def __init__(self, options: JavascriptProcessor, context: Context) -> None:
        self._engine = _Engine(options.script, seconds(options.timeout))
        self._use = options.use
        self._tests = options.use in ("filter", "split")
        # Results are dropped, spread and sent aside just as a Python function's are.
        self._deliver = FunctionProcessor(_same, use=options.use).validated().open(context)

    def apply(self, batch: Batch) -> Result:
        outputs, rejections = self._engine.run(batch.rows(), "filter" if self._tests else self._use)
        bad: Sequence[int] = [rejection.row for rejection in rejections]
        result = Result(rejected=[(batch, rejections)])
        if self._tests:
            result.add(split(batch.without(bad), np.delete(np.array(outputs, bool), bad), self._use == "split"))
        elif len(bad) < len(batch):
            result.add(self._deliver.apply(batch.with_data(outputs).without(bad)))
        return result

    def close(self) -> None:
        self._deliver.close()
        self._engine.close()
