"""What an op is, and how one is declared. `builtin/` holds our own declarations."""
