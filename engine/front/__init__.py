"""The front owns text: the protocol, chat templates, tokenizing and stop strings."""
