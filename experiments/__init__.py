"""One launcher for each study or benchmark: `python -m offrl.experiments.NAME`, whichever folder holds it."""

from pathlib import Path

__path__ += [str(Path(__file__).with_name(folder)) for folder in ("papers", "benchmarks")]
