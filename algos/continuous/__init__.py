"""Model-free offline RL for continuous actions. `iql` serves discrete ones too."""
