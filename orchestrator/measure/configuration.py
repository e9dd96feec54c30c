"""A launch in named parts, such as its box, its pin and each of its flags."""

Differences = dict[str, tuple[str | None, str | None]]


def differences(first: dict[str, str], second: dict[str, str]) -> Differences:
    """Each side's words for the parts on which they differ."""
    side_by_side = {part: (first.get(part), second.get(part)) for part in first | second}
    return {part: (a, b) for part, (a, b) in side_by_side.items() if a != b}
