"""Stochastic sampling: the SDE that has the marginals of a flow."""
