"""`offrl.fit_dynamics`: an ensemble that models the environment, and how accurate it is.

Of the runtime it imports only `policy`, `loop` and what they may.
"""
