"""Finds out what a trace took for granted, by running the source again on variations of the example call.

Python does not tell when code asks `a is b`, or walks over a dict. But a source that computes the same function after
two arguments are made one, or after the keys are reversed, does not depend on that, and its callers need no check.
"""
