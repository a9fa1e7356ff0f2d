"""All that the backend knows about torch's functions. ``table.py`` has one entry for each."""
