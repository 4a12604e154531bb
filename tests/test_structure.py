"""The layers and the seams that docs/architecture.md describes."""

import ast
import graphlib
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, get_args, get_origin, get_type_hints

import pytest
from bed.lab import REPOSITORY

from tpython.cli.step import STEPS
from tpython.servers import messages, serve
from tpython.servers.ssh import wire

LAYERS = [
    "__main__",
    "cli",
    "servers",
    "migration",
    "sweeps",
    "control",
    "backends",
    "launch",
    "jobs",
    "command workspace gpus",
    "config process",
    "base model __version__",
    "topology",
]
LAYER_OF = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
SOURCES = {
    ".".join(path.relative_to(REPOSITORY).with_suffix("").parts): path.read_text()
    for path in [*REPOSITORY.glob("tpython/**/*.py"), *REPOSITORY.glob("topology/*.py")]
    if path.name != "__init__.py"
}


def package(module):
    return module.removeprefix("tpython.").split(".")[0]


def imports(source):
    """Every name that is imported, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules_with(pattern):
    return {module for module, source in SOURCES.items() if re.search(pattern, source)}


def test_imports_point_down_only():
    edges = {
        (module, name)
        for module, source in SOURCES.items()
        for name in imports(source)
        if name.startswith(("tpython.", "topology.")) and package(name) != package(module)
    }
    assert len(edges) > 300
    assert [(a, b) for a, b in edges if LAYER_OF[package(b)] <= LAYER_OF[package(a)]] == []


def test_the_hook_imports_nothing_of_tpythons():
    inside = [source for module, source in SOURCES.items() if re.search(r"\.hook$", module)]
    assert inside
    assert [name for source in inside for name in imports(source) if "tpython" in name] == []


def test_one_function_changes_a_state_one_submits_and_one_makes_a_plan():
    setters = modules_with(r"(_replace|update)\([^)]*\bstate=")
    assert setters == {"tpython.jobs.lifecycle", "tpython.jobs.records"}  # That reads `killed`.
    assert modules_with(r"\brecords\.write\(") == {"tpython.jobs.lifecycle", "tpython.launch.draft"}
    assert modules_with(r"with draft\(") == {"tpython.control.submit"}
    assert modules_with(r"command\.build import build|import .*\bbuild\b") == {
        "tpython.launch.plan"
    }


def test_nothing_above_the_backends_asks_whether_a_job_is_on_slurm():
    asking = modules_with(r"\.slurm\b|CLUSTER|\(\"slurm\"\)|if job\.slurm_id")
    above = {module for module in asking if LAYER_OF[package(module)] < LAYER_OF["backends"]}
    assert above == {"tpython.cli.step"}  # It only names the steps that run on a node.


def test_only_topology_knows_a_vendor():
    signs = r"\bnvml\b|import pynvml|_VISIBLE_DEVICES|CUDA_|MIG-|/dev/(nvidia|kfd)|vendor =="
    assert {package(module) for module in modules_with(signs)} == {"topology"}


def test_each_step_names_a_function():
    for module, function in STEPS.values():
        assert f"def {function}(" in SOURCES[f"tpython.{module}"]


def test_the_command_line_only_parses_and_prints():
    """It locks, stores, starts and freezes nothing, and names no backend."""
    verbs = {m: source for m, source in SOURCES.items() if package(m) == "cli"}
    acting = r"\b(store|locks|lifecycle|subprocess)\.|\.write\(|\.editing\(|\bactions\."
    assert [module for module, source in verbs.items() if re.search(acting, source)] == []
    below = r"tpython\.(backends|workspace|servers\.ssh\.(connection|relay|session|wire))\b"
    assert [(m, n) for m in verbs for n in imports(verbs[m]) if re.match(below, n)] == []
    naming = modules_with(r"""["'](tpython\.)?cli\.""")
    assert {package(module) for module in naming} == {"cli"}


def untyped_parts(kind):
    """The parts of a message's type that say nothing of what they hold."""
    if kind in (Any, object, dict, list, tuple):
        return [kind]
    parts = get_type_hints(kind).values() if hasattr(kind, "_fields") else get_args(kind)
    return [found for part in parts for found in untyped_parts(part)]


def test_an_untyped_dict_is_found_at_any_depth():
    assert untyped_parts(list[tuple[int, dict[str, Any]] | None]) == [Any]
    assert untyped_parts(wire.Frame) == [Any]


@pytest.mark.parametrize("path", serve.FUNCTIONS)
def test_each_request_and_its_answer_are_typed_throughout(path):
    function = serve.function_named(path)
    request, answer = wire.request_type(function), get_type_hints(function)["return"]
    assert request.__name__ == path
    parameters = tuple(inspect.signature(function).parameters)
    assert parameters in (request._fields, (*request._fields, "caller"))
    assert {"kind", "size"}.isdisjoint(request._fields)  # A frame's header has these.
    if get_origin(answer) is Iterator:
        (answer,) = get_args(answer)
    assert answer is int or hasattr(answer, "_fields")
    assert untyped_parts(tuple[request, answer]) == []


def test_the_other_messages_are_typed_throughout():
    found = [
        kind for m in (messages, wire) for kind in vars(m).values() if hasattr(kind, "_fields")
    ]
    assert {kind for kind in found if untyped_parts(kind)} == {wire.Frame}


def test_all_that_is_asked_of_a_server_is_served():
    calls = r"(?:\.ask|listed|(?:call = |\.run\()partial)\(\s*(?:\w+\.)?(\w+)[,)]"
    asking = [source for module, source in SOURCES.items() if package(module) in ("cli", "servers")]
    asked = {name for source in asking for name in re.findall(calls, source)} - {"function", "call"}
    assert asked == {path.rpartition(".")[2] for path in serve.FUNCTIONS}


def test_no_module_imports_itself_by_way_of_others():
    def module_of(name):
        return name if name in SOURCES else name.rpartition(".")[0]

    needs = {module: set(map(module_of, imports(source))) for module, source in SOURCES.items()}
    assert "topology.protocol" in needs["topology.nvml"]
    graphlib.TopologicalSorter(needs).prepare()  # Its CycleError lists the modules.


def test_a_class_name_has_one_meaning():
    modules_by_name = defaultdict(list)
    for module, source in SOURCES.items():
        for name in re.findall(r"(?m)^class ([A-Z]\w*)", source):
            modules_by_name[name].append(module)
    assert len(modules_by_name) > 100
    assert {name: found for name, found in modules_by_name.items() if len(found) > 1} == {}


def stands_for_if(node):
    """Whether it multiplies by a truth value, or passes `bool` as a callback that does nothing."""
    if isinstance(node, ast.arguments):
        return "bool" in map(ast.unparse, filter(None, [*node.defaults, *node.kw_defaults]))
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)):
        return False
    right = ast.unparse(node.right)
    if isinstance(node.right, ast.Compare) or re.match(r"(bool|any|all)\(|not |.* and ", right):
        return True
    is_sequence = isinstance(node.left, (ast.List, ast.JoinedStr)) or (
        isinstance(node.left, ast.Constant) and isinstance(node.left.value, (str, bytes))
    )
    return is_sequence and not re.search(r"len\(|^[\dA-Z_ +-]+$", right)


@pytest.mark.parametrize(
    "line", ["'s' * (n > 1)", "[word] * job.held", "size * bool(x)", "def f(on_end=bool): ..."]
)
def test_the_disguises_of_if_are_known(line):
    assert any(map(stands_for_if, ast.walk(ast.parse(line))))


def test_if_is_written_as_if():
    assert [
        f"{module}: {ast.unparse(node)}"
        for module, source in SOURCES.items()
        for node in ast.walk(ast.parse(source))
        if stands_for_if(node)
    ] == []
