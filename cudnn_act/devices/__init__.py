"""Where arrays live, and how work is ordered there."""
