"""One record for each published D4RL score: its method's protocol, with the dataset's own settings.

d4rl_records.csv has the scores as their sources print them. A score is empty where the source's repository has the
settings but no table.
"""

import contextlib
import csv
import dataclasses
import json
from pathlib import Path
from typing import Any

from offrl.experiments.benchmarks.d4rl_sources import ANTMAZE, LOCOMOTION, PROTOCOLS, Protocol

# CORL counts 1,000 steps to an episode after it has dropped the last, so some of its returns straddle two.
RETURN_RANGE = "scales rewards by returns that ignore the timeout flags"
_DIFFERENCES = {
    ("mobile", "hopper-medium"): ("keeps α at 0.2",),
    ("cql", "hopper-medium"): (RETURN_RANGE,),
    ("iql", "hopper-medium"): (RETURN_RANGE,),
    ("iql", "hopper-medium-replay"): (RETURN_RANGE,),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record(Protocol):
    method: str
    dataset: str
    score: float | None  # normalised, and the mean over seeds
    spread: float | None  # the source's ±; CORL's is the standard deviation over seeds


def _value(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return text


def _record(method: str, dataset: str, score: str, spread: str, settings: str) -> Record:
    protocol = PROTOCOLS[ANTMAZE if dataset.startswith(ANTMAZE) else LOCOMOTION][method]
    own = {name: _value(text) for name, text in (pair.split("=") for pair in settings.split())}
    changed: dict[str, Any] = {
        "steps": own.pop("steps", protocol.steps),
        "settings": {"precision": "float32", **protocol.settings, **own},
        "differences": protocol.differences + _DIFFERENCES.get((method, dataset), ()),
    }
    numbers: dict[str, Any] = {"score": float(score) if score else None, "spread": float(spread) if spread else None}
    return Record(method=method, dataset=dataset, **(vars(protocol) | changed | numbers))


_ROWS = csv.DictReader(Path(__file__).with_suffix(".csv").read_text().splitlines())
RECORDS = {(row["method"], row["dataset"]): _record(**row) for row in _ROWS}
