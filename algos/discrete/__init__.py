"""Value methods for discrete actions."""
