"""One file for each subcommand of `engine`."""
