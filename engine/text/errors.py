"""The error that ends one request and no other."""

import re

import msgspec


class RequestError(Exception):
    def __init__(self, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.code, self.field = code, field
        self.counted = False  # in the metrics

    def __reduce__(self) -> tuple[object, ...]:
        return RequestError, (self.code, str(self), self.field)


class ContextTooLong(RequestError):
    """Clients know it by the words that OpenAI uses, and then shorten their history."""

    def __init__(self, count: int, unit: str, context: int) -> None:
        super().__init__(
            "context_too_long",
            f"the prompt has {count} {unit}. This model's maximum context length is {context} "
            "tokens, with the answer; shorten the prompt, or build with a larger --max-context",
        )
        self.count, self.unit, self.context = count, unit, context

    def __reduce__(self) -> tuple[object, ...]:
        return ContextTooLong, (self.count, self.unit, self.context)


def invalid(message: str, field: str | None = None) -> RequestError:
    return RequestError("invalid_request", message, field)


def invalid_field(error: msgspec.ValidationError) -> RequestError:
    """Names the field at the top of the request in which the fault lies."""
    text = re.sub(
        r"^Invalid value '(.*)'( - at `.*\.type`)", r"`\1` is not supported\2", str(error)
    )
    found = re.search(r"(?:at|in) `\$\.(\w+)", text) or re.search(r"`(\w+)`", text)
    return invalid(text[:500], found[1][:100] if found else None)


def not_json(where: str, error: Exception) -> RequestError:
    causes = {UnicodeDecodeError: "it is not UTF-8 text", RecursionError: "it is nested too deeply"}
    cause = next((text for kind, text in causes.items() if isinstance(error, kind)), str(error))
    return RequestError("invalid_json", f"{where} is not valid JSON: {cause}")
