"""The CUDA backend: generated kernels, compiled by NVRTC and launched as CuPy RawKernels.

A formula's code is inserted into a skeleton, which is one of the ``.cu`` files and holds the loops.
The resulting module has several kernels, and each launch picks one by size and alignment:

- ``wide``: 16-byte vectors fit, because the data is dense or its rows are whole vectors.
- ``straddle``: vectors run over the ends of rows, as with 7x7 planes or 3 channels.
- ``narrow``: rows fit 8-byte vectors, as with float16 halves of width 3420.
- ``single``: anything else.

A long row that is not aligned, as in a vocabulary of 50,257 words, is still loaded in vectors. Each
is shifted into place from the two aligned ones that it overlaps.

The skeleton for sums does not tile, so an input in another memory order is first copied in tiles.

An H100 at full memory speed has just under 10 instructions to spend on each byte that it moves.
To stay below that, indices have 32 bits where they can, calls into the maths library are off the
main path, and formulas keep denominators where the fast path of a division is exact. A whole IEEE
division would cost about 12 instructions and a branch.
"""
