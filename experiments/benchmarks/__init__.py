"""Scores on the suite and on D4RL, and measures of speed and memory."""
