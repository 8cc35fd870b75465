"""The TensorRT plugins. They have no kernels of their own: they launch the cubins of `cuda/`."""
