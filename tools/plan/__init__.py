"""The real scheduler and controller on a virtual clock, and the measurements made that way."""
