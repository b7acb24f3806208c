"""Rewrites the ops that have no rule of ours in terms of those that have."""
