"""`offrl.estimate`: asks policies about a log, fits what the estimators need, and judges what they find."""
