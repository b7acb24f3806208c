"""Runs the user's code on stand-ins for its tensors, and leaves that code and the process as they were."""
