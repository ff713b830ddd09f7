"""Policies in environments: evaluation, new logs, and the fresh experience of an online run.

Of the runtime it imports only `policy`, `loop` and what they may.
"""
