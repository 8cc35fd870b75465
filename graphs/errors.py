"""The error that a user can mend."""


class UserError(Exception):
    """Shown as one message, with no traceback. It names the cause and the remedy."""
