"""Ensembles of learned dynamics, and the methods that plan or train in them."""
