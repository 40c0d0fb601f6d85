"""What plugins declare, how they are found, and how each is kept from harming the others."""
