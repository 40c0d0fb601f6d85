from setuptools import Extension, setup

# Optional: without a compiler the core installs all the same, and does their work in Python.
NATIVE = ("kernel_core._calling._key", "kernel_core._programs._checks")
SHARED = ["kernel_core/_calling/_dlpack.h"]
setup(ext_modules=[Extension(name, [name.replace(".", "/") + ".c"], depends=SHARED, optional=True) for name in NATIVE])
