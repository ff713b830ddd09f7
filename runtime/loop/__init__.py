"""The one loop. It trains agents, dynamics models and the estimators' networks, each as a population.

Of the runtime it imports only `devices` and `storage`.
"""
