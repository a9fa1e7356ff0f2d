"""The backends. Each turns a ``Task`` into a ``Launch``, and none imports another."""
