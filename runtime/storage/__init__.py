"""Files, checkpoints, a run's workdir, and the writers of its metrics.

Of the runtime it imports only `devices`.
"""
