"""Generates stubs from CUDA sources and binaries."""
