"""The one training loop, and everything around it: populations, rollouts, checkpoints, policies and logs."""
