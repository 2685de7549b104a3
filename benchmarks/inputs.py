"""The seeded inputs. Each is a frame, from which come both the messages and the expected results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.engines.job import BID, FEATURES

START_MS = 1_704_095_880_000
"""Two minutes before 08:00 UTC, so that q14 sees two times of day."""
_LETTERS = list("abcdefghijklmnopqrstuvwxyz")
_CHANNELS = pl.Series(["Google", "Facebook", "Baidu", "Apple"])
_ROW = pl.int_range(pl.len(), dtype=pl.Int64)


def _fields(*names: str | pl.Expr) -> pl.Expr:
    return pl.struct(*names).struct.json_encode()


@dataclass(frozen=True)
class Input:
    name: str
    records: int
    """At a scale of 1."""
    make: Callable[[int], pl.DataFrame]
    """Gives that many rows in the order of their `ts`, each with its `partition`."""
    text: Callable[[], pl.Expr] = lambda: _fields(pl.exclude("partition"))
    key: str | None = None
    partitions: int = 2
    in_files: bool = False


def _texts(rng: np.random.Generator, count: int, length: int, letters: list[str] = _LETTERS) -> pl.Series:
    """Texts whose lengths are within a fifth of `length`, drawn from a pool."""
    lengths = rng.integers(length * 4 // 5, length * 6 // 5 + 1, min(1000, 2_000_000 // length))
    pool = pl.Series(["".join(rng.choice(letters, each)) for each in lengths])
    return pool.gather(rng.integers(0, len(pool), count))


def bids(count: int, auctions: int = 1000) -> pl.DataFrame:
    """5,000 bids to a second of event time."""
    rng = np.random.default_rng(1)
    columns = {
        "auction": rng.integers(1000, 1000 + auctions, count),
        "bidder": rng.integers(10_000, 60_000, count),
        "price": rng.integers(100, 10_000, count),
        "channel": _CHANNELS.gather(rng.integers(0, 4, count)),
    }
    return pl.DataFrame(columns).with_columns(ts=START_MS + _ROW // 10 * 2, partition=pl.col("auction") % 2)


def _hot_key(count: int) -> pl.DataFrame:
    # The hot auction has a partition to itself, so that both partitions are equally long.
    auction = pl.when(pl.col("partition") == 0).then(1000).otherwise("auction")
    return bids(count, 2000).with_columns(auction=auction)


def _million_keys(count: int) -> pl.DataFrame:
    # At a scale of 1, a window of 10 s holds a million bids.
    return bids(count, 1_000_000).with_columns(ts=START_MS + _ROW * 57_000 // count)


def _nexmark(count: int) -> pl.DataFrame:
    """Of every 50 events, 1 is a person, 3 are auctions and 46 are bids; 10,000 to a second."""
    rng = np.random.default_rng(2)
    person, place = np.divmod(np.arange(count), 50)
    auction = person * 3 + np.clip(place - 1, 0, 2)
    oldest_auction, active_people = np.maximum(auction - 100, 0), np.minimum(person + 1, 1000)
    any_auction = rng.integers(oldest_auction, auction + 11)
    any_bidder = person + 1 - active_people + rng.integers(0, active_people + 10)
    is_bid = place > 3
    bid_auction = np.where(rng.random(count) < 1 / 2, auction // 100 * 100, any_auction)
    bidder = np.where(rng.random(count) < 3 / 4, person // 100 * 100 + 1, any_bidder)
    channels = pl.concat([_CHANNELS, pl.Series([f"channel-{number}" for number in range(10_000)])])
    channel = np.where(rng.random(count) < 1 / 2, rng.integers(0, 4, count), rng.integers(4, 10_004, count))
    columns = {
        "event_type": np.where(is_bid, BID, np.minimum(place, 1)),
        "ts": START_MS + np.arange(count) // 10,
        "auction": np.where(is_bid, bid_auction, auction) + 1000,
        "bidder": np.where(is_bid, bidder, person) + 1000,
        "price": np.round(10 ** (rng.random(count) * 6) * 100).astype(np.int64),
        "channel": channels.gather(channel),
        "extra": _texts(rng, count, 68),
    }
    # A bidder keeps to one partition, and the hot ones take turns.
    return pl.DataFrame(columns).with_columns(partition=(pl.col("bidder") + pl.col("bidder") // 100) % 2)


def _nexmark_text() -> pl.Expr:
    kind, extra, word = pl.col("event_type"), pl.col("extra"), pl.col("extra").str.head(8)
    person = pl.struct(
        id="bidder",
        name=word + " " + word,
        emailAddress=word + "@example.com",
        creditCard=pl.lit("1234 5678 9012 3456"),
        city=word,
        state=pl.lit("OR"),
        extra=extra + extra,
    )
    auction = pl.struct(
        id="auction",
        itemName=word,
        description=extra,
        initialBid="price",
        reserve=pl.col("price") * 2,
        expires=pl.col("ts") + 300,
        seller="bidder",
        category=10 + pl.col("auction") % 5,
        extra=pl.concat_str([extra] * 6),
    )
    url = pl.format("https://www.example.com/{}/{}/item.htm?query=1", word, word).alias("url")
    bid = pl.struct("auction", "bidder", "price", "channel", url, "extra")
    parts = {"person": person, "auction": auction, "bid": bid}
    return _fields(
        kind,
        "ts",
        *(pl.when(kind == number).then(part).alias(name) for number, (name, part) in enumerate(parts.items())),
    )


def _with(columns: Callable[[np.random.Generator, int], dict[str, object]]) -> Callable[[int], pl.DataFrame]:
    return lambda count: bids(count).with_columns(**columns(np.random.default_rng(3), count))


def _wide(rng: np.random.Generator, count: int) -> dict[str, object]:
    words = _texts(rng, count, 8)
    return {f"c{number}": words if number % 4 == 0 else pl.col("bidder") + number for number in range(195)}


def _nested(rng: np.random.Generator, count: int) -> dict[str, object]:
    address = pl.struct(city=_texts(rng, count, 10), zip="bidder")
    items = pl.concat_list(
        pl.struct(sku=pl.col("auction") + number, quantity=pl.col("price") % 7) for number in range(3)
    )
    return {"buyer": pl.struct(name=_texts(rng, count, 12), address=address), "items": items}


def is_bad() -> pl.Expr:
    return pl.col("bidder") % 100 == 7


def _sometimes_bad() -> pl.Expr:
    """Half of the bad records are cut short, and half have a price that is not a number."""
    text = _fields(pl.exclude("partition"))
    spoiled = pl.when(pl.col("price") % 2 == 0).then(text.str.head(30))
    return pl.when(is_bad()).then(spoiled.otherwise(text.str.replace(r'"price":\d+', '"price":"?"'))).otherwise(text)


BIDS = Input("bids", 10_000_000, bids, key="auction")
FEW_BIDS = Input("few-bids", BIDS.records // 10, bids, key="auction")
HOT_KEY = Input("hot-key", 8_000_000, _hot_key, key="auction")
MILLION_KEYS = Input("million-keys", 5_700_000, _million_keys, key="auction")
NEXMARK = Input("nexmark", 6_000_000, _nexmark, _nexmark_text)
BID_FILES = Input("bid-files", 6_000_000, bids, in_files=True)
TINY = Input("tiny", 3_000_000, bids, lambda: _fields(pl.col("auction").alias("a"), pl.col("price").alias("p")))
LARGE = Input("large", 10_000, _with(lambda rng, count: {"channel": _texts(rng, count, 100_000)}))
WIDE = Input("wide", 200_000, _with(_wide))
NESTED = Input("nested", 1_500_000, _with(_nested))
NON_ASCII = Input(
    "non-ascii", 2_000_000, _with(lambda rng, count: {"channel": _texts(rng, count, 30, list('éñüßЖжλ東京한글🙂 "\\'))})
)
SOME_BAD = Input("some-bad", 2_000_000, bids, _sometimes_bad)
MANY_PARTITIONS = Input(
    "many-partitions", 3_000_000, _with(lambda rng, count: {"partition": pl.col("auction") % 64}), partitions=64
)


def _model_weights() -> tuple[np.ndarray, np.ndarray]:
    # Small whole numbers keep float32 exact, so that every engine's scores must be equal.
    rng = np.random.default_rng(4)
    return rng.integers(-1, 2, (3, 32)).astype(np.float32), rng.integers(-1, 2, (32, 1)).astype(np.float32)


def model_scores(frame: pl.DataFrame) -> pl.Series:
    """What the model should give, worked out without ONNX."""
    hidden, last = _model_weights()
    parts = (part.to_numpy().astype(np.float32) for part in frame.select(FEATURES).iter_slices(20_000))
    return pl.Series(
        "score", np.concatenate([np.maximum(part @ hidden, 0) @ last for part in parts]).ravel(), pl.Float64
    )


def save_model(path: Path) -> None:
    """A perceptron with 3 inputs and 32 hidden units."""
    import onnx
    import onnx.parser

    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> score (float[N, 3] x) => (float[N, 1] y)'
        "{ sums = MatMul(x, hidden) \n active = Relu(sums) \n y = MatMul(active, last) }"
    )
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, _model_weights(), ["hidden", "last"]))
    onnx.save(model, path)
