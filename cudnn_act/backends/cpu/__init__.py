"""The CPU backend: LLVM vector code for the host's instruction set.

A kernel is a plain loop over contiguous vectors, compiled once per formula and dtypes. A small
runtime feeds it any layout tile by tile, on as many threads as pay off.
"""
