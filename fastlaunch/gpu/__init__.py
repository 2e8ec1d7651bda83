"""Everything cold that talks to CUDA, on cuda-python. Importing this package loads `cuda.bindings`."""
