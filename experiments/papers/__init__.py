"""The source papers' studies, one launcher each. They may import `benchmarks`."""
