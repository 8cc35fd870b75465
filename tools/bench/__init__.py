"""`engine bench`: latency and goodput under each policy, with the arms interleaved."""
