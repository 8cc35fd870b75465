"""A Ray Serve application: one front over many cores. It needs the `ray` extra."""
