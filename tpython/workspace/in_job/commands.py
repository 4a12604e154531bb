"""Read a command or a shell's text: what kind of program does it start?"""

from __future__ import annotations

from . import system

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Sequence

HOOK_FOLDER = "tpython-hook"
HOOK_VARIABLE = "TPYTHON_HOOK"  # The hook's folder, for the `python` that is first on PATH.
RUNNER = "run-frozen"
SHIMS_FOLDER = "tpython-shims"
SHIMMED = ("python", "python3", "torchrun")
SHELLS = ("sh", "bash", "dash", "zsh")
_PYTHON_TOOLS = ("torchrun", "accelerate", "deepspeed", "pytest", "tpython")
# Programs and shell words that change no file by themselves.
_HARMLESS = frozenset(
    (
        ": [ [[ break case cd command conda continue date df dirname done echo esac exit export "
        "false fi for free grep gpustat head hostname ls mamba micromamba mkdir module nproc "
        "nvidia-smi popd printf ps pushd pwd read readlink realpath rocm-smi seq set shift sleep "
        "squeue tail test trap true ulimit umask uname unset wait wc which"
    ).split()
)
# Words after which the command itself follows.
_BEFORE_COMMAND = frozenset(
    "! { } do elif else env exec if nice nohup then time until while".split()
)
_OUTPUT_WORDS = r"o|out\w*|save\w*|results?|dest|dump|write|report|metrics|pred\w*|logs?|to"
_QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\""""


def runner_words(python: str, workspace: str) -> list[str]:
    """What stands before a command that scripts.py is to run."""
    return [python, "-I", "-S", f"{workspace}/{RUNNER}"]


def is_python(program: str) -> bool:
    name = system.name_of(program)
    return name.startswith(("python", *_PYTHON_TOOLS)) or name.endswith(".py")


def skips_hook(argv: list[str]) -> bool:
    """Whether this is a Python with -I, -E or -S."""
    if not system.name_of(argv[0]).startswith("python"):
        return False
    for word in argv[1:]:
        if not word.startswith("-") or word[1:2] in "cm":
            break
        if word[1:2] not in "-WX" and not set(word).isdisjoint("IES"):
            return True
    return False


def named_inputs(args: Sequence[str], endings: Container[str]) -> dict[int, tuple[str, str]]:
    """The arguments that name a file to read, by position: the text before the path, and the path.

    Its flag tells an output from a config. Where that is silent, the file's name does.
    """
    found = {}
    for at, arg in enumerate(args):
        head, equals, path = arg.rpartition("=")
        if "." in path and path.rpartition(".")[2].lower() in endings:
            import re

            flag = (head or (args[at - 1] if at and args[at - 1].startswith("-") else "")).lower()
            hint = flag if "conf" in flag or "cfg" in flag else f"{flag} {system.name_of(path)}"
            if not re.search(rf"(?<![a-z])({_OUTPUT_WORDS})(?![a-z])", hint.lower()):
                found[at] = (head + equals, path)
    return found


def shell_input(argv: list[str]) -> tuple[int, bool]:
    """Where a shell's command line has its script, and whether that is text after -c. Else 0."""
    if system.name_of(argv[0]) not in SHELLS:
        return 0, False
    at, is_text = 1, False
    while at < len(argv) and argv[at].startswith(("-", "+")):
        word = argv[at]
        if not word.startswith("--"):
            if "s" in word:
                return 0, False
            is_text = is_text or "c" in word
        at += 2 if word[-1] in "oO" or word in ("--rcfile", "--init-file") else 1
    return (at, is_text) if at < len(argv) else (0, False)


def interpreter_of(script: bytes) -> list[str]:
    """The words of a script's `#!` line, less a plain `env`."""
    line = system.decode(script.partition(b"\n")[0]) if script.startswith(b"#!") else ""
    words = line[2:].split()
    if words and system.name_of(words[0]) == "env":
        return words[2:] if words[1:2] == ["-S"] else words[1:]
    return words


def may_change_files(argv: list[str], script_of: Callable[[str], bytes]) -> bool:
    """Whether a command may change files where the hook does not see it.

    `script_of` gives the content of a script by its path. In doubt the answer is yes.
    """
    at, is_text = shell_input(argv)
    if is_text:
        return text_may_change_files(argv[at])
    if at or "/" in argv[0]:
        script = script_of(argv[at])
        program = argv if at else interpreter_of(script)
        if script and program and system.name_of(program[0]) in SHELLS:
            return text_may_change_files(system.decode(script))
        argv = program or argv
    return skips_hook(argv) or not (is_python(argv[0]) or system.name_of(argv[0]) in _HARMLESS)


def text_may_change_files(text: str) -> bool:
    import re

    def blank(found: re.Match[str]) -> str:
        inner = re.findall(r"\$\(([\w./-]+)|`([\w./-]+)", found[0]) if found[0][0] == '"' else []
        return "" if found[0][0] == "#" else "_" + "".join(f";{a}{b};: " for a, b in inner)

    bare = re.sub(rf"{_QUOTED}|(?<!\S)#.*|\$\{{[^}}]*\}}", blank, text.replace("\\\n", " "))
    bare = re.sub(r"\d?&?>>?\s*(&\d|/dev/null|\S*\.(log|out|err)\b)", " ", bare)
    if ">" in bare:
        return True
    for command in re.split(r"[;&|\n(`]", bare):
        words = command.partition(")")[0].split()
        while words and (words[0] in _BEFORE_COMMAND or re.match(r"\w+\+?=", words[0])):
            del words[0]
        activates = words[:1] in (["."], ["source"]) and re.search("activate|conda|rc$", words[-1])
        if words and not activates and may_change_files(words, lambda _: b""):
            return True
    return False


def before_each_script(text: str, prefix: str) -> str:
    """Shell text with `prefix` before each command that runs a shell script."""
    if ".sh" not in text:
        return text
    import re

    value = rf"(?:{_QUOTED}|[^\s;&|()'\"\\])*"
    leading = "|".join([*map(re.escape, _BEFORE_COMMAND), "srun", r"timeout +\S+", rf"\w+={value}"])
    shell = rf"(?:[\w./]*/)?(?:{'|'.join(SHELLS)}) +(?:-[a-bd-z]+ +)*"
    script = rf"""(?:{shell}["']?[\w./$-]+|[\w.$-]*/[\w./-]*)\.sh\b"""
    pattern = rf"((?:^|[;&|(\n])\s*(?:(?:{leading}) +)*)(?={script})|{_QUOTED}|<<[\s\S]*"
    return re.sub(pattern, lambda m: m[0] if m[1] is None else f"{m[0]}{prefix} ", text)


def quote(word: str) -> str:
    return "'" + word.replace("'", "'\\''") + "'"
