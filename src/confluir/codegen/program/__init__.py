"""Joins the kernels into a program: entry points, threads and object files."""
