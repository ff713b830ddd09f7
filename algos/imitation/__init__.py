"""Learning from demonstrations, without rewards."""
