"""The task of ../rollout.py. `merge` has a bug on purpose, which its tests expose."""


def merge(intervals: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Joins the intervals that overlap or touch."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            first, last = merged.pop()
            start, end = first, min(last, end)
        merged.append((start, end))
    return merged
