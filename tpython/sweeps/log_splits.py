"""Tell whether a log gives a metric for several splits, as in `train acc 0.9` and `val acc 0.7`."""

from __future__ import annotations

import re

from tpython.command import shell

# The word for each split, with the endings that it may have. Training comes last.
_ENDINGS = {
    "val": "(?:id|idation)?",
    "eval": "(?:uation)?",
    "test": "(?:ing)?",
    "train": "(?:ing)?",
}
_ANY_SPLIT = rf"(?<![a-z])(?:{'|'.join(word + end for word, end in _ENDINGS.items())})(?![a-z])"


def are_named_in(words: str) -> bool:
    return re.search(_ANY_SPLIT, words.lower()) is not None


def of_metric(name: str, text: str) -> set[str]:
    """A number belongs to the last split that its line names before it."""
    up_to_number = rf"(?:(?!{_ANY_SPLIT}).)*?(?<![\w./-]){re.escape(name.lower())}\W+\d"
    lowered = text.lower()
    # The word comes first, since a pattern that starts with plain text is searched for fast.
    return {
        word
        for word, ending in _ENDINGS.items()
        if re.search(rf"{word}(?<![\w./-]{word}){ending}(?![\w./-]){up_to_number}", lowered)
    }


def how_to_choose(splits: set[str], key: str, name: str) -> str:
    """The message, with a pattern for one of the splits."""
    first, *others = (word for word in _ENDINGS if word in splits)
    pattern = rf"""(?i:\b{first}{_ENDINGS[first]})\b.*?\b{re.escape(name)}["' =:|]+([^\s,}}]+)"""
    return (
        f"its log has it for {first} and for {' and '.join(others)}.\n"
        f"To take {first}, add: --metric {shell.quote(f'{key}={pattern}')}"
    )
