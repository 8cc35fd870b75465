"""The kernels: one folder per device, and the records that all of them read."""
