"""Finds the regions that a provider wants, and turns them into calls."""
