"""Small tasks with known answers, built-in logs, and the adapter that steps Gymnasium environments."""

DEMO_PREFIX, SUITE_PREFIX = BUILT_IN = "demo/", "suite/"
