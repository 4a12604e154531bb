"""Decide what is secret, and hide it in all that tpython keeps for good, prints or sends.

A value is secret by the name of its variable, flag or key, or by its own shape.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache

HIDDEN = "(hidden)"
_SHORTEST_SEARCHED = 8  # A shorter value turns up in other text by chance.

# The words of a name. One of the first set always marks a secret, and one of the second may.
_SURE = ("secret", "password", "passwd", "passphrase", "credential", "jwt", "webhook")
_LIKELY = ("key", "token", "pass", "pwd", "pat", "auth", "authorization", "dsn", "cookie")
# Before a likely word, these settle it: `api_key` is a secret, and `pad_token` is none.
_OF_A_LOGIN = "api access auth private license hf hub wandb openai aws github db ssh pg".split()
_OF_A_MODEL = "pad eos bos unk sep cls mask special stop start end image placeholder".split()
# After a word of either set, these name something about the secret.
_ABOUT = "file path dir sock len length size dim type".split()
_INNOCENT_WORDS = "tokeni[sz]|key_?(point|frame|word|board|map)|(mon|don|tur|hoc|hot)key"

_NO_VALUE = r"(?i)|true|false|none|null|value|\.\.\.|\$[{(A-Z_].*|\{[\w.-]+\}|\(hidden\)"
_COUNT_OR_MARKUP = r"-?[\d.]{1,10}(e-?\d+|[kKMBGT])?|<.*>|\[.*\]"
_PLAIN_WORDS = r"[a-z]{1,12}([_./][a-z]{1,12}){0,3}\d?"

# The last group that matches is the secret. Compiling these would slow every launch, so each
# comes after some text that it needs.
_SHAPES = (
    ("://", r"://[^/\s@:]*:([^/\s]+)@|https?://([^/\s@:]+)@"),
    ("hook", r"https://(?:hooks\.slack\.com/\w+|[\w.]+/(?:api/webhooks|webhookb2))/([\w/@-]+)"),
    ("Bearer ", r"Bearer ([\w.~+/=-]{8,})"),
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
    r"\.env(\.(?!example|sample).*|rc)?|.*\.(env|pem|key|p12|pfx)|id_(rsa|dsa|ecdsa|ed25519)"
    r"|(.*[._-])?(secrets?|credentials?|token|api_?keys?)(\.(json|ya?ml|toml|ini|cfg|txt))?"
    r"|(kaggle|.*service[_-]?account.*|client_secret.*|.*private_key)\.json|"
    r"\.(netrc|pypirc|pgpass|npmrc|s3cfg)"
)


def is_key_file(name: str) -> bool:
    return bool(re.fullmatch(_KEY_FILE, name.lower()))


def _may_name_one(text: str) -> bool:
    lower = text.lower()
    return any(word in lower for word in (*_SURE, *_LIKELY))


def _is_named_secret(name: str, value: str) -> bool:
    """Any word of a VARIABLE counts. Of a flag or a key only the last does, as `--key_dim` and
    `--token_type` are common, and a rerun cannot take them from the shell.
    """
    words = name.lower().replace("-", "_").replace(".", "_").strip("_").split("_")
    if not _may_name_one(name.replace("PATH", "")) or words[-1] in _ABOUT or name.endswith("PWD"):
        return name.endswith("_PWD")
    spelled = re.sub(_INNOCENT_WORDS, "", "_".join(words))
    is_variable, stem = name.isupper(), re.sub("_url$|(?<!s)s$", "", spelled)
    if re.fullmatch(_NO_VALUE, value):
        return False
    if any(word in spelled if is_variable else stem.endswith(word) for word in _SURE):
        return True
    joined = stem.replace("_", "")
    if any(joined.endswith(kind + word) for kind in _OF_A_LOGIN for word in _LIKELY):
        return True
    if re.fullmatch(_COUNT_OR_MARKUP, value) or not set(words).isdisjoint(_OF_A_MODEL):
        return False
    if is_variable:
        return "key" in spelled or "token" in spelled or not set(words).isdisjoint(_LIKELY)
    if stem.endswith(("token", "_pat")):
        return not spelled.endswith("s")
    # `--sort_key val/loss` names a key of a dictionary.
    return words[-1] in _LIKELY and not re.fullmatch(_PLAIN_WORDS, value)


def _spans(text: str, *, is_source: bool = False) -> Iterator[tuple[int, int]]:
    """Where the secrets are. In source code, a value without quotes is an expression."""
    for needed, shape in _SHAPES:
        for found in re.finditer(shape, text) if needed in text else ():
            if not re.fullmatch(_NO_VALUE, found[found.lastindex or 0]):
                yield found.span(found.lastindex or 0)
    for sign, before in (("--", _FLAG_AND_VALUE), ("", _NAME_AND_VALUE)):
        if (sign in text if sign else "=" in text or ": " in text) and _may_name_one(text):
            for found in re.finditer(f"{before}(?={_VALUE})", text):
                how = found.lastgroup or ""
                if not (is_source and how == "bare") and _is_named_secret(found[1], found[how]):
                    yield found.span(how)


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
        follows = before.startswith("-") and "=" not in before and not word.startswith("--")
        if follows and _is_named_secret(before, word):
            yield before, word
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
