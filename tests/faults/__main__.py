import argparse
import tempfile
from collections import Counter
from pathlib import Path

import faults
from faults.pipelines import KINDS
from faults.trial import Trial, proxied_kafka
from voltray.sandbox import VoltDBServer

parser = argparse.ArgumentParser(description=faults.__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--faults", type=int, default=200, help="how many in all, shared among the pipelines")
parser.add_argument("--pipelines", nargs="+", choices=KINDS, default=KINDS)
options = parser.parse_args()

dealt = Counter()
with proxied_kafka() as (kafka, proxy), VoltDBServer() as voltdb:
    for kind in options.pipelines:
        with tempfile.TemporaryDirectory() as folder:
            trial = Trial(kind, options.seed, Path(folder), kafka, proxy, voltdb)
            dealt += trial.run(options.faults // len(options.pipelines))
print(f"{dealt.total()} faults: {dict(dealt.most_common())}")
