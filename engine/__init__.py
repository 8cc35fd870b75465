"""What serves: the core, its controller and the front. Only the names in `__all__` are stable."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.api import AsyncEngine, Chunk, Completion, Engine
    from engine.text.errors import RequestError
    from graphs.errors import UserError

__all__ = ["AsyncEngine", "Chunk", "Completion", "Engine", "RequestError", "UserError"]


def __getattr__(name: str) -> Any:
    """On first use, as a core process imports this package too, and needs none of them."""
    if name not in __all__:
        raise AttributeError(f"module 'engine' has no attribute {name!r}")
    module = "graphs.errors" if name == "UserError" else "engine.api"
    return getattr(importlib.import_module(module), name)
