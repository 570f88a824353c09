"""Many control planes at once, with no I/O: what a set writes and when, and what a report finds."""
