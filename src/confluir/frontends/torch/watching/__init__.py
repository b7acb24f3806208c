"""Follows a run of the source, to learn what it computes and what it assumes of its arguments."""
