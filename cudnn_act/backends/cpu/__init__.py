"""The CPU backend: LLVM vector code for the host's instruction set.

A kernel is a plain loop over contiguous vectors. It depends only on the formula, the dtypes and
which inputs are broadcast. A small runtime feeds it any layout in tiles, which are pieces that fit
the first cache levels, on as many threads as pay off. ``job.py`` says how each operand gets there.

The elements after the last whole vector run through the same loop, in a padded copy. So an
element's position cannot change its bits.
"""
