"""What is built ahead of time: programs, bundles, and the back ends that replay them."""
