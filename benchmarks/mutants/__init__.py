"""How many mechanical mutants of right kernels `check` fails: python -m benchmarks.mutants"""
