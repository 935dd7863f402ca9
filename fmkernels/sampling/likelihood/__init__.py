"""Divergences of a model, and the log-densities that follow from them."""
