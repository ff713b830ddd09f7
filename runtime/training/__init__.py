"""`offrl.train` and `offrl.finetune`: `job` checks the request, `trainer` runs it on the loop, `run` is the result.

It imports nothing of `ope`, `export`, `report` or `selection`.
"""
