"""Evidence for the GPU kernels: on a card (`make gpu`), under Triton's interpreter, and from its compiler. Not shipped."""
