"""One launcher per experiment: `python -m offrl.experiments.NAME`."""
