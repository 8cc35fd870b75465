"""The core owns tokens: requests, pages, the scheduler and the loop."""
