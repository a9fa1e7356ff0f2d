"""Stage 3: decide what each region computes, saves and writes. The outcome is a ``Fusion``."""
