"""Solvers for tasks small enough to tabulate or to fit with linear features. They work in float64."""
