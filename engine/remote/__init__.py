"""A draft model as a service, and a target's use of one."""
