"""Layers as `kernelize` leaves them: replaced methods, quantized weights, and their state dicts."""
