"""Stage 4: make a ``RegionCall`` from each ``Fusion``, and put those calls into the graph."""
