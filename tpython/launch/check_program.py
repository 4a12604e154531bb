"""Look at a job's program before it runs: is it there, and what does it declare?"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

from tpython.base.errors import NOT_FOUND, TpythonError, did_you_mean, usage
from tpython.command import arguments, declared, interpreter, shell
from tpython.command.declared import Declared
from tpython.launch import gpu_words
from tpython.model import Context, JobSpec, Program, Request, Workspace


def _examine(request: Request, context: Context, saved: Workspace | None) -> Program:
    """If the code is `saved`, the script may be gone from the project by now."""
    if request.kind == "each":
        interpreter.locate(request.shell or "bash", context.env, context.cwd)
    python = interpreter.find_python(context.env, context.cwd)
    if context.python and not (python and context.python.endswith(f"/{python}")):
        python = context.python  # Its folder is first on PATH, but it has another name.
    if request.launched_by:
        named = interpreter.locate(request.launched_by, context.env, context.cwd)
        if named.endswith("/torchrun"):
            named = f"{os.path.dirname(named)}/python"
        python = interpreter.first_found([named], context.env, context.cwd) or python
    if not python and (request.is_python or request.ddp) and not request.prints_only:
        raise TpythonError(
            "neither python nor python3 is on PATH.", "Activate an environment.", NOT_FOUND
        )
    program = Program(python or "python")
    path = os.path.join(context.cwd, request.target)
    gone = saved and not os.path.exists(path)
    if request.kind == "exec":
        gpu_words.refuse_open_container(request, context)
        if not gone or "/" not in request.target:
            interpreter.locate(request.target, context.env, context.cwd)
        return program._replace(script=os.path.realpath(path) if "/" in request.target else "")
    if request.kind not in ("script", "module"):
        return program
    is_file = request.kind == "script"
    script = os.path.realpath(path) if is_file and gone else _script(request, context.cwd)
    if is_file:
        _refuse_what_is_no_script(request, script)
    special = os.path.basename(script) in context.settings.meta_scripts
    old = saved.restored if saved else ""
    found = _declared(script, context.cwd, special, old) if script else Declared()
    gpu_words.refuse_count_or_choice(request, found)
    gpu_words.refuse_two_numberings(request, context)
    probes = bool(found.write_metas) and request.query_metas
    forwards = request.gpus_at is not None or found.gpus == "list"
    forwards |= probes and found.gpus != "integer"
    return program._replace(
        script=script,
        probes=probes,
        local_rank_flag=_local_rank_flag(request, script, old),
        forwards_gpus=request.strip_gpus is None
        and (forwards if request.forward_gpus is None else request.forward_gpus),
        adds_wandb=special
        and request.try_add_wandb
        and found.wandb in ("value", "list")
        and "WANDB_MODE" not in context.env,
    )


def _refuse_what_is_no_script(request: Request, script: str) -> None:
    typed, rest = request.target, shell.join(request.args)
    if typed.endswith(".ipynb"):
        fix = f"Use: tpython exec jupyter execute {shell.quote(typed)}"
        raise usage(f"{typed} is a notebook, which Python cannot run.", fix)
    if typed.endswith((".sh", ".bash", ".slurm", ".sbatch")):
        fix = f"Use: tpython exec bash {shell.quote(typed)} {rest}".rstrip()
        raise usage(f"{typed} is a shell script, which Python cannot run.", fix)
    if script and not typed.endswith(".py") and os.access(script, os.X_OK):
        with open(script, "rb") as file:
            if file.read(4) == b"\x7fELF":
                how = "--python" if os.path.basename(typed).startswith("python") else "exec"
                fix = f"Use: tpython {how} {shell.quote(typed)} {rest}".rstrip()
                raise usage(f"{typed} is a program, and no Python script.", fix)


def script_of(request: Request, cwd: str) -> str:
    """The real path of the file that the request runs, if it names one."""
    if request.kind == "exec":
        path = os.path.realpath(os.path.join(cwd, request.target))
        return path if "/" in request.target and os.path.isfile(path) else ""
    return _script(request, cwd) if request.kind in ("script", "module") else ""


def _script(request: Request, cwd: str) -> str:
    """The real path of the script, or of a module's source if it lies here."""
    if request.kind == "module":
        base = os.path.join(cwd, *request.target.split("."))
        files = (f"{base}.py", f"{base}/__main__.py")
        return next((os.path.realpath(path) for path in files if os.path.isfile(path)), "")
    path = os.path.join(cwd, request.target)
    if os.path.isdir(path) and os.path.isfile(f"{path}/__main__.py"):
        return os.path.realpath(f"{path}/__main__.py")
    is_readable = os.access(path, os.R_OK) and not os.path.isdir(path)
    if is_readable and os.path.isfile(path) and not path.startswith(("/dev/", "/proc/")):
        return os.path.realpath(path)
    if request.target == "-" or is_readable:
        return ""  # A pipe, which can be read only once.
    if request.basic:
        return ""  # The line may be meant for another directory.
    if os.path.exists(path):
        raise usage(
            f"{request.target} is not a script that can be read.",
            "Check the path and its permissions.",
        )
    folder = os.path.dirname(request.target)
    beside = os.listdir(parent) if os.access(parent := f"{os.path.dirname(path)}/", os.R_OK) else []
    guess = did_you_mean(request.target, (os.path.join(folder, name) for name in beside))
    raise usage(
        f"there is no script {request.target} in {cwd}.",
        f"{guess}For other programs, use `tpython exec`.",
    )


@cache
def _declared(script: str, cwd: str, whole_project: bool, saved: str) -> Declared:
    """The flags in the source: that of the snapshot in the folder `saved`, or else today's."""
    if copies := _saved_sources(script, saved):
        return declared.scan(iter(copies if whole_project else copies[:1]))

    def sources() -> Iterator[str]:
        yield script
        if whole_project:
            from tpython.workspace import choose, freeze

            root, wide = freeze.find_root(cwd, script)
            files = choose.choose(root, choose.Rules(only_packages=wide)).files
            yield from (f"{root}/{name}" for name in sorted(files) if name.endswith(".py"))

    return declared.scan(sources())


def _saved_sources(script: str, saved: str) -> list[str]:
    """The snapshot's copy of the script, and then those of all its Python files."""
    if not saved:
        return []
    from tpython.workspace import snapshot

    with suppress(OSError, KeyError):
        taken = snapshot.read(os.path.basename(saved))
        names = (name for name in sorted(taken.under_root()) if name.endswith(".py"))
        return list(map(taken.copy_of, [os.path.relpath(script, taken.root), *names]))
    return []


def _local_rank_flag(request: Request, script: str, saved: str) -> str:
    """The flag through which each rank is told its number, or nothing if it needs none."""
    if not request.ddp or request.local_rank is False:
        return ""
    copies = _saved_sources(script, saved) if script else []
    spellings, reads_variable = declared.local_rank_flags(copies[0] if copies else script)
    if request.local_rank:
        return spellings[0] if spellings else "--local-rank"
    is_typed = any(arguments.has_flag(request.args, flag) for flag in spellings)
    return spellings[0] if spellings and not (reads_variable or is_typed) else ""


def check(spec: JobSpec) -> Callable[[], Program]:
    """Examine the program, and ask its Python about torch. The returned function waits for that."""
    request, context = spec.request, spec.context
    program = _examine(request, context, spec.saved)
    if (
        not request.ddp
        or request.launcher == "direct"
        or not (context.python or interpreter.find_python(context.env, context.cwd))
        or not os.path.isdir(context.cwd)  # --basic, on a server that lacks the project.
    ):
        return lambda: program
    version = interpreter.ask_torch(program.python, context.env, context.cwd)

    def answer() -> Program:
        if not (found := version()) and not request.prints_only:
            where = interpreter.locate(program.python, context.env, context.cwd)
            raise TpythonError(
                f"torchrun needs torch, which {where} does not have.",
                "Activate the job's environment, or add --launcher direct.",
            )
        old = bool(found and found.torch < (1, 9))
        if old and request.nodes > 1:
            raise TpythonError("several nodes need torch 1.9 or later.", "Upgrade torch.")
        early = bool(found and found.torch < (2, 4))
        static = bool(found and found.python >= (3, 12) and (2, 2) <= found.torch < (2, 4))
        flag = program.local_rank_flag
        if request.local_rank and found and found.torch < (2, 0):
            flag = "--local_rank"  # As the old module spelled it then.
        return program._replace(
            local_rank_flag=flag, old_torch=old, early_torchrun=early, static_rendezvous=static
        )

    return answer
