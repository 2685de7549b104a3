"""What an engine is told to do, and the plain functions that several share. Imports only the standard library."""

from __future__ import annotations

import json
import sys
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

WORKERS = 2
TUNED_CONSUMER = {"fetch.queue.backoff.ms": "10"}
TUNED_PRODUCER = {"linger.ms": "20"}
WINDOW_MS = 10_000
SLIDE_MS = 2_000
GRACE_MS = 5_000
# Times are even, so no two bids are exactly a gap apart, which engines would judge differently.
SESSION_GAP_MS = 601
Q12_WINDOW_MS = 1_000
SIDE_INPUT_ROWS = 10_000
# q5 finds a window's busiest auction as the maximum of count * Q5_SHIFT + auction, which also settles ties.
Q5_SHIFT = 10**9
BID = 2
FEATURES = ["auction", "bidder", "price"]
NEXMARK_FIELDS = {
    "q0": ["auction", "bidder", "price", "extra"],
    "q1": ["auction", "bidder", "price", "extra"],
    "q2": ["auction", "price"],
    "q5": ["auction"],
    "q7": ["auction", "bidder", "price"],
    "q11": ["bidder"],
    "q12": ["bidder"],
    "q13": ["auction", "bidder", "price"],
    "q14": ["auction", "bidder", "price", "extra"],
}
"""The fields of a bid that each query needs. Every engine declares these alone."""


@dataclass(frozen=True)
class Job:
    query: str
    broker: str
    input: str
    """A topic, or a folder."""
    output: str
    folder: str
    """Private to this run."""
    tuned: bool = True
    exactly_once: bool = False
    read_seconds: float | None = None
    """Read for this long, then close every window and exit."""
    worker: int = 0
    ports: tuple[int, ...] = ()

    @staticmethod
    def given() -> Job:
        return Job(**json.loads(sys.argv[1]))

    @property
    def model(self) -> str:
        return str(Path(self.folder).parent / "model.onnx")

    def note(self, event: str) -> None:
        """Tell the harness when something first happened."""
        path = Path(self.folder, event)
        if not path.exists():
            draft = path.with_suffix(f".{self.worker}")
            draft.write_text(repr(time.time()))
            draft.replace(path)

    def noted(self, event: str) -> float | None:
        path = Path(self.folder, event)
        return float(path.read_text()) if path.exists() else None


def transform(bid: dict[str, Any]) -> dict[str, Any]:
    return {"auction": bid["auction"], "bidder": bid["bidder"], "price": bid["price"] * 2, "ts": bid["ts"]}


@cache
def _session(model: str) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def scores(model: str, features: Any) -> list[float]:
    return _session(model).run(None, {"x": features})[0].ravel().tolist()


def with_scores(model: str, bids: list[dict[str, Any]]) -> list[dict[str, Any]]:
    features = [[bid["auction"], bid["bidder"], bid["price"]] for bid in bids]
    return [
        {"auction": bid["auction"], "ts": bid["ts"], "score": score}
        for bid, score in zip(bids, scores(model, features), strict=True)
    ]
