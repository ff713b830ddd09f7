"""Off-policy evaluation, and policy gradients that rest on it."""
