"""Layers as `kernelize` leaves them: replaced methods, quantized and frozen weights, and their state dicts."""
