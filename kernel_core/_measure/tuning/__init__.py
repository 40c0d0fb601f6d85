"""`tune`: making a profile by measurement."""
