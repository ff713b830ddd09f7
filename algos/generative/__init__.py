"""Policies that generate actions: by denoising, along a flow, or as the next token of a sequence."""
