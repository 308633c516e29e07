"""The data that callers hand to commands and files."""

from ._errors import InvalidArgument


def as_bytes(name: str, data: bytes | str) -> bytes:
    try:
        if isinstance(data, bytes):
            return data
        return data.encode() if isinstance(data, str) else memoryview(data).tobytes()
    except (TypeError, UnicodeError) as cause:
        raise InvalidArgument(f"{name} must be bytes or a str: {cause}") from None
