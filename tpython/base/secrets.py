"""Decide what is secret, and hide it in all that tpython keeps for good, prints or sends.

A value is secret by the name of its variable, flag or key, or by its own shape.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise

HIDDEN = "(hidden)"
_SHORTEST_SEARCHED = 8  # A shorter value turns up in other text by chance.

# The words of a name. A sure one always marks a secret, and a likely one may.
_SURE = ("secret", "password", "passwd", "passphrase", "credential", "jwt", "webhook")
_OF_PEOPLE = ("pass", "pwd", "pw", "auth")  # They make these up, so they may look like anything.
_LIKELY = (*_OF_PEOPLE, "key", "token", "pat", "authorization", "dsn", "cookie")
# Before a likely word, these settle it: `api_key` is a secret, and `pad_token` is none.
_OF_A_LOGIN = (
    "api access auth private secret license hf hub wandb openai aws github db ssh pg smtp"
).split()
_OF_A_MODEL = (
    "pad eos bos unk sep cls class mask special stop start end next per image placeholder "
    "metric monitor sort label"
).split()
# After a word of either set, these name something about the secret.
_ABOUT = "file path dir sock len length size dim type".split()
_INNOCENT_WORDS = (
    "tokeni[sz]|key_?(point|frame|word|board|map)|(mon|don|tur|hoc|hot)key"
    "|(forward|backward|first|second|low|high|band)_?pass"
)

_NO_VALUE = (
    r"(?i:|true|false|yes|no|none|null|value)|\.\.\.|\{[\w.-]+\}|\(hidden\)"
    r"|\$([{(].*|([A-Z_][A-Z\d_]*|[a-z_]+)([)}/].*)?)"  # A shell's variable.
    r"|[~.]*/\S*\.[a-z]{2,4}"  # A file, which may hold one.
)
_COUNT = r"-?[\d.]{1,10}(e-?\d+|[kKMBGT])?"
_PLAIN_WORDS = r"[a-z]{1,12}([_./-][a-z]{1,12}){0,3}\d?|-?[\d.]+"
_COMMAND = r" (python|--?\w|\S+\.(py|sh)\b)"
_WORD_OR_NUMBER = (
    r".{1,5}|0x[\da-f]{1,8}|[A-Za-z]{0,14}\d{0,19}[A-Za-z]{0,3}\d?|[a-z]{,14}([A-Z][a-z]{2,14})+"
)

# The last group that matches is the secret. Compiling these would slow every launch, so each
# comes after some text that it needs.
_SHAPES = (
    ("://", r"://[^/\s@:]*:([^/\s]+)@|https?://([^/\s@:]+)@"),
    ("hook", r"https://(?:hooks\.slack\.com/\w+|[\w.]+/(?:api/webhooks|webhookb2))/([\w/@-]+)"),
    ("Bearer ", r"Bearer ([\w.~+/=-]{8,})"),
    ("Authorization", r"Authorization\W+(?:Basic|[Tt]oken) ([\w.~+/=-]{8,})"),
    *((name, rf"[?&][\w-]*{name}([\w%+/=-]{{12,}})") for name in ("sig=", "Signature=")),
    ("PRIVATE KEY", r"-BEGIN [A-Z ]*PRIVATE KEY-+([\w\s\\+/=]+)"),
    *((prefix, rf"\b({prefix}[A-Za-z\d]{{30,}})") for prefix in ("hf_", "ghp_", "gho_", "ghs_")),
    *(
        (prefix, rf"(?<![\w/.-])({prefix}(?=[\w-]*[A-Z])[\w.-]{{16,}})")
        for prefix in ("sk-", "github_pat_", "glpat-", "xoxb-", "xoxp-", "pypi-", "AKIA", "AIza")
    ),
)
_VALUE = r"""(?:"(?P<double>[^"\n]*)"|'(?P<single>[^'\n]*)'|(?P<bare>[^\s"'&;,\[{-][^\s"'&;,]*))"""
# As in `--token X`, `"--token", "X"`, `token=X`, `"token": "X"` and `token: str = "X"`.
_SUSPECT = rf"(?=[\w.-]{{0,80}}?(?i:{'|'.join((*_SURE, *_LIKELY))}))([\w.-]{{1,80}})"
_FLAG_AND_VALUE = rf"""(?<![\w-])(?=--){_SUSPECT}(?: +|["'],\s*(?=["'][^-]))"""
_NAME_AND_VALUE = rf"""(?<![\w.-]){_SUSPECT}["']?(?:: ?str)?\]?[ \t]*[:=][ \t]*\[?"""

_KEY_FILE = (
    r"\.env(\.(?!example|sample|template).*|rc)?|.*\.(env|pem|key|p12|pfx)"
    r"|id_(rsa|dsa|ecdsa|ed25519)"
    r"|(.*[._-])?(secrets?|credentials?|token|api_?keys?)(\.(json|ya?ml|toml|ini|cfg|txt))?"
    r"|(kaggle|.*service[_-]?account.*|client_secret.*|.*private_key)\.json|"
    r"\.(netrc|pypirc|pgpass|npmrc|s3cfg)"
)


def is_key_file(name: str) -> bool:
    if not re.fullmatch(_KEY_FILE, name := name.lower()):
        return False
    return not re.search(rf"(^|[._-])({'|'.join(_OF_A_MODEL)})[._-]token", name)


def _may_name_one(text: str) -> bool:
    lower = text.lower()
    return any(word in lower for word in (*_SURE, *_LIKELY))


def _looks_generated(value: str) -> bool:
    """Whether it is more than words and numbers, as `val/top1_acc` and `12.5ms` are."""
    parts = re.findall(r"[A-Za-z\d]+", value)
    is_written = all(re.fullmatch(_WORD_OR_NUMBER, part) for part in parts)
    return not is_written or bool(re.fullmatch(r"[\da-fA-F-]{20,}", value))


@lru_cache(maxsize=1024)
def _is_named_secret(name: str, value: str) -> bool:
    """Any word of a VARIABLE counts. Of a flag or a key only the last does, as `--key_dim` and
    `--token_type` are common, and a rerun cannot take them from the shell.
    """
    words = name.lower().replace("-", "_").replace(".", "_").strip("_0123456789").split("_")
    if not _may_name_one(name.replace("PATH", "")) or words[-1] in _ABOUT or name.endswith("PWD"):
        return name.endswith("_PWD")
    if re.fullmatch(_NO_VALUE, value):
        return False
    spelled = re.sub(_INNOCENT_WORDS, "", "_".join(words))
    stem = re.sub("_url$|(?<!s)s$", "", spelled)
    joined, last = stem.replace("_", ""), spelled.rpartition("_")[2]
    sure = (*_SURE, *(kind + word for kind in _OF_A_LOGIN for word in _LIKELY))
    if name == "--token" or joined.endswith(sure):
        return True
    if name.isupper() and "." not in name:
        if any(word in spelled for word in _SURE):
            return True
        if any(first + second in sure for first, second in pairwise(words)):
            return True  # As `AWS_ACCESS_KEY_ID`.
        is_count = re.fullmatch(_COUNT, value) and not (last in _OF_PEOPLE and len(value) > 3)
        if last in _LIKELY and set(words).isdisjoint(_OF_A_MODEL) and not is_count:
            return True
        is_likely = "key" in spelled or "token" in spelled or not set(words).isdisjoint(_LIKELY)
        return is_likely and _looks_generated(value)
    if last in _OF_PEOPLE and (name.startswith("-") or "." in name):
        return not re.fullmatch(_PLAIN_WORDS, value)
    # `--sort_key val/loss` names a key of a dictionary, and `ms/token: 12` is a measurement.
    return (last in _LIKELY or last.endswith(("key", "token"))) and _looks_generated(value)


def _spans(text: str, *, is_source: bool = False) -> Iterator[tuple[int, int]]:
    """Where the secrets are. In source code, a value without quotes is an expression."""
    for needed, shape in _SHAPES:
        for found in re.finditer(shape, text) if needed in text else ():
            if not re.fullmatch(_NO_VALUE, found[found.lastindex or 0]):
                yield found.span(found.lastindex or 0)
    for signs, before in ((("--",), _FLAG_AND_VALUE), (("=", ": ", '":', "':"), _NAME_AND_VALUE)):
        if any(sign in text for sign in signs) and _may_name_one(text):
            for found in re.finditer(f"{before}(?={_VALUE})", text):
                how = found.lastgroup or ""
                name, value = found[1], found[how]
                if is_source and not _looks_generated(value):
                    name = name.lower()  # `SHAPE_KEY = "shape"` is a constant, and no variable.
                if not (is_source and how == "bare") and _is_named_secret(name, value):
                    yield found.span(how)


@lru_cache(maxsize=1024)
def is_secret(name: str, value: str) -> bool:
    """Whether the value of this variable, flag or key is a secret, or has one in it."""
    return _is_named_secret(name, value) or any(_spans(value))


def hide(text: str, known: Collection[str] = (), *, is_source: bool = False) -> str:
    """The text without the secrets that it shows itself, and without those that are `known`."""
    for value in sorted(known, key=len, reverse=True):
        if len(value) >= _SHORTEST_SEARCHED:
            text = text.replace(value, HIDDEN)
            if (cut := text.rfind(value[:_SHORTEST_SEARCHED])) >= 0 and value.startswith(
                text[cut:]
            ):
                text = text[:cut] + HIDDEN  # The text was cut short in the middle of it.
    pieces, at = [], 0
    for start, end in sorted(_spans(text, is_source=is_source)):
        if start >= at:
            pieces += [text[at:start], HIDDEN]
        at = max(at, end)
    return "".join([*pieces, text[at:]])


@lru_cache(maxsize=1024)  # A sweep's records have mostly the same words.
def hide_value(name: str, value: str) -> str:
    return HIDDEN if _is_named_secret(name, value) else hide(value)


def named(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The name and value of each word of a command: `--a X`, `--a=X` and `a=X` all have a name."""
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        is_name = before.startswith("-") or ("." in before and before.isupper())  # As for yacs.
        follows = is_name and "=" not in before and not word.startswith("--")
        if follows and _is_named_secret(before, word):
            yield before, word
        elif equals and name.isupper() and " " in value and re.search(_COMMAND, value):
            yield "", word  # A line of shell, whose variable ends at the space.
        elif equals and name.lstrip("+-").replace(".", "_").replace("-", "_").isidentifier():
            yield name, value
        else:
            yield before if follows else "", word


def hide_words(words: Sequence[str]) -> tuple[str, ...]:
    pairs = zip(words, named(words), strict=True)
    return tuple(
        word.removesuffix(value) + hide_value(name, value) for word, (name, value) in pairs
    )


def values_in(env: Mapping[str, str], words: Sequence[str] = ()) -> set[str]:
    """The secrets in an environment and a command, for `hide` to search for."""
    found = set()
    for name, value in (*env.items(), *named(words)):
        found |= {value[start:end] for start, end in _spans(value)}
        if _is_named_secret(name, value):
            found.add(value)
    return found


def split(env: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The variables that may be kept, and those that may not."""
    secret = {name: value for name, value in env.items() if is_secret(name, value)}
    return {name: value for name, value in env.items() if name not in secret}, secret
