from setuptools import Extension, setup

# Optional: without a compiler the core installs all the same, and builds its cache keys in Python.
setup(ext_modules=[Extension("kernel_core._calling._key", ["kernel_core/_calling/_key.c"], optional=True)])
