"""One module per subcommand, each a thin shell over a Python function.

A module has `define(options)`, `run(options, rest)`, which returns a JSON value, and `describe(value)`. It may
have `accepts(word, rest)` for arguments that are not flags of its own, and `failure(value)` for an error to exit
with after the result is printed. None imports JAX before `run`.
"""
