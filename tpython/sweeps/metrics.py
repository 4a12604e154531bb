"""What a metric is, and how a log gives it. A number is right or absent."""

from __future__ import annotations

import math
import re
from array import array
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from tpython.base import files
from tpython.base.errors import usage
from tpython.command import shell
from tpython.sweeps import log_splits

_NUMBER = (
    r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
    r"|(?i:nan|inf|infinity)\b)"
)
_WRAPPER = r"(?:[Tt]ensor|tf\.Tensor|[Aa]rray|np\.float\d+)\("
# What makes a number part of something larger.
_MORE = (
    rf"%?(?:[ \t,;|│]+(?:- )?{_NUMBER}%?(?![^\s,|│)\]])"  # 9 8
    rf"|[ \t]*[(\[] *(?i:(?:avg|average|mean)\W+)?{_NUMBER}%? *[)\]]"  # 9 (8)
    r"|[ \t]*(?:[/±→~*=]|\+ |\+/?-|[-=]+>|x 10\^|of|out of|to) *-?\d"  # 9 / 10
    r"| (?:[kKMBG]|[mb]illion|thousand)(?![^\s,])"  # 9 M
    r"| (?:days?,|h|min) \d+(?::| ?(?:s|m|min)\b)"  # 9 min 8 s
    r"| (?:samples|images|examples|epochs|steps|batches)\b(?![\w/]*[ =:]+\d))"  # It counts these.
)
_PLAIN = (
    rf"""(?:["']|{_WRAPPER})?(?P<list>\[+ *)?(?P<number>{_NUMBER})(?(list) *\])"""
    rf"""(?=%?[.'"]*(?:[\s)\]}}]|$|[,;|│](?![-+.]?\d)))(?!{_MORE})"""
)
_BAR = (
    r"[ \t:]*(?:\d+%(?:\|(?! *[A-Za-z])| \d+/\d+ \[)|\d+\w* \[\d+:|\|[ █]*\|"  # tqdm's
    r"|(?:\d+% *(?:\(\d+ of \d+\) *)?)?(?:[━█╸]|[|\[][#=>█]))"  # Any that is drawn.
)
_AFTER_NAME = (
    rf"""["']?(?!{_BAR})(?:[ \t]*[=:](?![=:])[ \t]*"""
    rf"|(?:[ \t]*[|│][ \t]*|[ \t]+)(?=\[*\u2212?{_NUMBER}|{_WRAPPER}|None\b))(?:{_PLAIN})?"
)
# The forms of a plain number that most logs have. After any other, its group is empty.
_USUAL = (
    r"(?:'?[=: ] ?(-?\d+\.?\d*(?:e-\d+)?)"
    r"(?= *[\n\]}]|,? +(?:[-|] )?'?(?!o[fu]|to |[mb]illion|day|min )[A-Za-z]{2})|)"
)
# tpython's own lines, a command, a line of a drawn traceback, a bar that shows only its share, and
# arguments on one line.
_NO_RESULT = (
    r"tpython: |.*\bpython[\d.]* .*\.py |[│ ]*│ [❱ ] *\d+ "
    r"|(?i:.*\b(sav|comput|calculat|generat|sampl|extract|load)ing [^=:,]*: +\d+%( done)?$)"
    r"|(?i:(.*[^\w ] +)?(arg(s|v|uments)|options|command|overrid(es|ing)): +\S)"
)
# A line that may give the metric in percent, or say how far its evaluation has come.
_SHARE_OR_RESULT = r"(?i).*\b(evaluat|validat|measur|estimat|scor)ing [^=:,]*: +\d+%$"
# The line above one that quotes the source or the command.
_QUOTES = r'.*  File "|.*:\d+: \w*Warning: |tpython: .* submitted '
_SETTINGS = r"(?i)(?:namespace|args|arguments|config|configuration|cfg|h(?:yper)?param(?:eter)?s)"
_OF_RESULTS = r"(?i)\b(results?|best) "  # As in `Results for this config:`.
_NEAR = 20_000  # How far a dump of the arguments may reach, in characters.
_MOST_POINTS = 200
_HUGE = 1e100  # A diverged run's number, which no answer of another server may hold.
CurvePoints = list[tuple[float, float]]  # Steps, with their values.


class Metric(NamedTuple):
    key: str  # What stands before the `=`.
    name: str
    best: str = ""  # min, max, or empty for the last value.
    pattern: str = ""
    script: str = ""  # The job's. Its arguments tell a dump of them from a result.


class UnclearError(Exception):
    """The metric is there, but not as one plain number. The message says what is there."""


def parse(words: Iterable[str]) -> list[Metric]:
    """Each is `[min:|max:]NAME[=PATTERN]`. A pattern holds for every metric of its name."""
    found, patterns = {}, {}
    for word in words:
        key, equals, pattern = word.partition("=")
        best = key[:3] if key.startswith(("min:", "max:")) else ""
        if not (name := key[4:] if best else key).strip():
            raise usage(f"the metric {word!r} has no name.", "Write [min:|max:]NAME[=PATTERN].")
        if equals:
            _check(name, pattern)
            patterns[name] = pattern
        found[key] = Metric(key, name, best, pattern)
    return [m._replace(pattern=m.pattern or patterns.get(m.name, "")) for m in found.values()]


def _check(name: str, pattern: str) -> None:
    fix = rf"Put parentheses around the number, as in '{name}=score: (\S+)'."
    try:
        groups = re.compile(pattern).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise usage(f"the pattern of {name} is no regular expression: {error}.", fix) from None
    if not groups:
        raise usage(f"the pattern of {name} has no group.", fix)


def finite(value: float | None) -> float | None:
    return value if value is not None and abs(value) < _HUGE else None


def plain_number(word: str) -> float | None:
    """As in `0.31`, `93%` and `tensor([0.31])`."""
    found = re.fullmatch(rf"{_PLAIN}[%\])]*(, \w+=.*\))?", word.strip())
    return float(found["number"].replace(",", "")) if found else None


class Curve:
    """A metric's values in order: the last, the extremes, and an even sample to plot."""

    def __init__(self) -> None:
        self.extremes = {"": math.nan, "min": math.inf, "max": -math.inf}  # By `Metric.best`.
        self.sample: CurvePoints = []
        self.count, self.stride = 0, 1
        self.first_step = self.last_step = math.nan

    def add(self, step: float, value: float) -> None:
        """`step` is nan if it is not known."""
        extremes, self.last_step = self.extremes, step
        extremes[""] = value
        extremes["min"], extremes["max"] = min(extremes["min"], value), max(extremes["max"], value)
        if not self.count:
            self.first_step = step
        if not self.count % self.stride:
            self.sample.append((self.count + 1 if finite(step) is None else step, value))
            if len(self.sample) > _MOST_POINTS:
                self.sample, self.stride = self.sample[::2], self.stride * 2
        self.count += 1

    @property
    def points(self) -> CurvePoints:
        end = self.count if finite(self.last_step) is None else self.last_step
        every = dict([*self.sample, (end, self.extremes[""])])
        return [(step, value) for step, value in every.items() if finite(value) is not None]


def in_log(blocks: Iterable[bytes], metric: Metric) -> float | None:
    """`blocks` hold whole lines, the last block first. Raises UnclearError."""
    if not metric.best:
        return finite(next(_values(blocks, metric), None))
    sign = -1 if metric.best == "max" else 1
    best = _Lowest(math.inf, "")
    splits: set[str] = set()
    may_mix_splits = not (metric.pattern or log_splits.are_named_in(metric.name))
    for text in _texts(blocks, metric):
        best = _lowest(text, metric, sign, best)
        if may_mix_splits and (splits or log_splits.are_named_in(best.lead)):
            splits |= log_splits.of_metric(metric.name, text)
    if len(splits) > 1:
        raise UnclearError(log_splits.how_to_choose(splits, metric.key, metric.name))
    return finite(sign * best.value)


class _Lowest(NamedTuple):
    value: float
    lead: str  # What its line has before the metric's name.


def _lowest(text: str, metric: Metric, sign: int, so_far: _Lowest) -> _Lowest:
    """Of the values times `sign`. Only a number that would be the lowest has its line looked at."""
    words = [] if metric.pattern else _mention(metric.name, _USUAL).findall(text)
    if words and all(words):  # A log may have millions, so the usual form has a quick way.
        word = min(words, key=float) if sign > 0 else max(words, key=float)
        if sign * float(word) >= so_far.value:
            return so_far
        found = _mention(metric.name).search(text, text.rfind("\n", 0, text.find(word)) + 1)
        if found and found["number"] == word and _value(word, found, metric) is not None:
            return _Lowest(sign * float(word), _lead(found))
    for word, found in _mentions(text, metric):
        may_be_lowest = not word or sign * float(word.replace(",", "")) < so_far.value
        value = _value(word, found, metric) if may_be_lowest else None
        if value is not None and sign * value < so_far.value:
            so_far = _Lowest(sign * value, _lead(found))
    return so_far


def _lead(found: re.Match[str]) -> str:
    return found.string[found.string.rfind("\n", 0, found.start()) + 1 : found.start()]


def curve_in_log(blocks: Iterable[bytes], metric: Metric) -> CurvePoints:
    curve = Curve()
    for value in reversed(array("d", _values(blocks, metric))):
        curve.add(math.nan, value)
    return curve.points


def _values(blocks: Iterable[bytes], metric: Metric) -> Iterator[float]:
    """The last comes first."""
    for text in _texts(blocks, metric):
        for word, found in _mentions(text, metric):
            if (value := _value(word, found, metric)) is not None:
                yield value


def _texts(blocks: Iterable[bytes], metric: Metric) -> Iterator[str]:
    """The blocks that may have the metric, as plain lines."""
    needed = b"" if metric.pattern else metric.name.encode(errors="replace")
    for block in blocks:
        if needed in block:
            if b"\x1b" in block:
                block = re.sub(rb"\x1b\[[\d;?]*[A-Za-z]", b"", block)
            yield block.replace(b"\r", b"\n").replace(b"\b", b"\n").decode(errors="replace")


@cache
def _mention(name: str, after: str = _AFTER_NAME) -> re.Pattern[str]:
    """The name comes first, since a pattern that starts with plain text is searched for fast."""
    return re.compile(rf"{re.escape(name)}(?<![\w./-]{re.escape(name)}){after}")


def _mentions(text: str, metric: Metric) -> Iterator[tuple[str, re.Match[str]]]:
    """Each place that names the metric, the last first, with its number if that is plain."""
    if not metric.pattern:
        for found in reversed(list(_mention(metric.name).finditer(text))):
            yield found["number"], found
        return
    own = re.compile(metric.pattern)
    for line in filter(own.search, reversed(text.split("\n"))):
        for found in reversed(list(own.finditer(line))):
            if found[1] is not None:
                number = plain_number(found[1].rstrip(",;"))
                yield "" if number is None else repr(number), found


def _value(word: str, found: re.Match[str], metric: Metric) -> float | None:
    """None if the line reports no result, and nan if it reports that there is none."""
    text, at = found.string, found.start()
    start, end = text.rfind("\n", 0, at) + 1, text.find("\n", at)
    line = text[start:] if end < 0 else text[start:end]
    if metric.pattern:
        if line.startswith("tpython: "):
            return None
        if not word:
            raise UnclearError(f"its pattern takes {found[1][:80]!r}, which is no number.")
        return float(word)
    above = text[max(0, start - _NEAR) : max(0, start - 1)]
    if _is_no_result(line, at - start, above) or _is_in_bare_dump(metric, above, text, start):
        return None
    if not word and re.match(r"(None|null|N/A)\b", text[found.end() : found.end() + 5]):
        return math.nan
    others = list(_mention(metric.name).finditer(line))
    has_other_numbers = any(other["number"] != word for other in others)
    if not word or has_other_numbers or re.match(_SHARE_OR_RESULT, line):
        raise UnclearError(_with_a_pattern(line, others, metric))
    return float(word.replace(",", ""))


def _is_no_result(line: str, column: int, above: str) -> bool:
    """Whether the name at `column` stands in quoted source, or in a dump of the arguments."""
    if re.match(_NO_RESULT, line):
        return True
    if opening := re.search(rf"{_SETTINGS}[ :=]*[({{].*", line[:column]):
        is_open = sum(map(opening[0].count, "({")) > sum(map(opening[0].count, ")}"))
        return is_open and not re.search(_OF_RESULTS, line[: opening.start()])
    if not (line.startswith((" ", "\t")) or line.endswith(",")):
        return False
    lines = above.split("\n")
    heading = next((head for head in reversed(lines) if not re.match(r"\s|.*,$|$", head)), "")
    is_dump = re.search(rf"{_SETTINGS}[-=:({{ ]*$", heading) and not re.search(_OF_RESULTS, heading)
    return bool(is_dump or re.match(_QUOTES, lines[-1]))


def _is_in_bare_dump(metric: Metric, above: str, text: str, start: int) -> bool:
    """Whether the metric is an argument of the script, first named here among all the others."""
    names = _arguments_of(metric.script)
    if len(names) < 3 or metric.name not in names or _mention(metric.name).search(above):
        return False
    reach = 2 * len(names)  # In lines. A dump may have more arguments than the script shows.
    before = above.split("\n")[-reach:]
    after = text[start : start + _NEAR].split("\n")[:reach]
    return names <= set(re.findall(r"""(\w+)["']?[ .]*[=:]""", "\n".join(before + after)))


@cache
def _arguments_of(script: str) -> set[str]:
    """As argparse names them."""
    source = files.read_if_there(script).decode(errors="replace") if script.endswith(".py") else ""
    flags = re.findall(
        r"""add_argument\(\s*(?:["']-\w["'],\s*)?["']--([\w-]+)(?![^()]*dest=)""", source
    )
    return {flag.replace("-", "_") for flag in flags}


def _with_a_pattern(line: str, mentions: list[re.Match[str]], metric: Metric) -> str:
    """The line, and a pattern for the last number that follows the name."""
    at = mentions[-1].start() if mentions else 0
    said = (
        f"this line does not give one plain number:\n  {line[max(0, at - 60) : at + 100].strip()}"
    )
    # With the word before it, if the line has the name twice.
    word_before = re.findall(r"[A-Za-z]+\W{1,3}$", line[:at]) if len(mentions) > 1 else []
    rest = re.match(rf"(?:{_WRAPPER}|\d[eE]|[^A-Za-z])*", line[at + len(metric.name) :][:100])
    *pieces, _ = re.split(r"(-?\d+\.?\d*(?:[eE][-+]?\d+)?)", rest[0] if rest else "")
    if not pieces:
        return said
    literals = ["".join([*word_before, metric.name, pieces[0]]), *pieces[2::2]]
    escaped = (re.sub(r"(\\ )*(\\[(\[])(\\ )*", r" *\2 *", re.escape(s)) for s in literals)
    pattern = re.sub(r"(\\ )+", " +", r"[-+.\de]+".join(escaped)) + r"([-+.\de]+)"
    flag = shell.quote(f"{metric.key}={pattern}")
    return f"{said}\nTo take {pieces[-1]}, add: --metric {flag}"
