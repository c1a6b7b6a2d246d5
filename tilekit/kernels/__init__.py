"""Kernels, one to a file, written with tilekit's public API alone."""
