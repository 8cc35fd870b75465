"""`python -m tools` is the `engine` command, for a checkout that is not installed."""

from tools.cli import main

main()
