"""Profiles as selection needs them: calls in ranges, the records, their file, and their effect on a ranking."""
