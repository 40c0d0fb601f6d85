"""Checks of the GPU kernels: on a card (`make gpu`), in Triton's interpreter, and by its compiler. Not shipped."""
