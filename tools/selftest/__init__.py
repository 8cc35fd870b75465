"""`engine selftest`: proves a back end on this machine, with no checkpoint and no network."""
