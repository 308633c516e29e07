"""The data that callers hand to commands and files."""

from ._errors import InvalidArgument, blamed


def as_bytes(name: str, data: bytes | str) -> bytes:
    try:
        if isinstance(data, bytes):
            return data
        return data.encode() if isinstance(data, str) else memoryview(data).tobytes()
    except (TypeError, UnicodeError) as cause:
        error = InvalidArgument(f"{name} must be bytes or a str: {cause}")
        # A model can write half of a surrogate pair into any text.
        raise blamed("workload" if isinstance(cause, UnicodeError) else "caller", error) from None
