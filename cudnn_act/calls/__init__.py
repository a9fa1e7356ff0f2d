"""From an op's arguments to launches: trace, lay out, choose a backend, check, run."""
