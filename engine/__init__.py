"""What serves: the core that owns tokens, its controller, and the front that owns text."""

__all__: list[str] = []
