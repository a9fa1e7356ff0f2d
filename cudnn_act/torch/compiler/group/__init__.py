"""Stage 2: find the nodes that a kernel can compute, and group them into regions."""
