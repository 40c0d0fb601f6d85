"""What a quantized layer holds in place of its float weight, and how that is saved and loaded."""
