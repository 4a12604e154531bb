"""The manual's commands run, its files parse, and it names every flag."""

import re
import shutil

import pytest
from bed import needs
from bed.lab import REPOSITORY

from tpython.cli import help
from tpython.cli.verbs import VERBS
from tpython.config.flags import FLAGS

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def blocks(language):
    pattern = rf"(?ms)^ *```{language}\n(.*?)^ *```"
    found = [(page, block) for page in PAGES for block in re.findall(pattern, page.read_text())]
    return [pytest.param(block, id=page.stem) for page, block in found]


@pytest.fixture
def examples(me):
    shutil.copytree(
        REPOSITORY / "examples",
        me.project,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("runs", "results"),
    )
    return me


@pytest.mark.parametrize("block", blocks("sh"))
def test_commands_run(examples, block):
    needs.torch()
    assert "Traceback" not in examples.spawn("bash", "-e", "-c", block).finish().stderr


def test_the_walk_through_shows_true_output(examples):
    def plain(output):
        return re.sub(r"[\d.]+s\b|\b[0-9a-f]{7}\b", "TIME or CODE", output).split()

    shown = "".join(block.values[0] for block in blocks("console"))
    steps = re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", shown)
    assert len(steps) == 7
    for command, output in steps:
        result = examples.spawn("bash", "-c", f"{command} 2>&1").finish(None)
        assert plain(result.stdout) == plain(output)


def test_the_slurm_pages_commands_print_what_they_would_submit(examples):
    examples.write("train.py")
    examples.write("lr.toml", "command = 'train.py'\n[grid]\nlr = [1, 2]")
    examples.settings(examples.read("site.toml"))
    lines = re.findall(
        r"(?m)^    (tpython.* --slurm [^#\n]*)", (REPOSITORY / "docs/slurm.md").read_text()
    )
    assert len(lines) == 4
    for line in lines:
        assert "--account=vision" in examples.spawn("bash", "-c", f"{line} --basic").finish().stdout


@pytest.mark.parametrize("block", blocks("toml"))
def test_files_parse(me, block):
    if "hydra.run.dir" in block:
        sweep = me.write("doc.toml", f"{block}[grid]\nx = [1]")
        assert "x=1" in me.run("sweep", "--list", sweep).stdout
    elif "[hosts." in block:
        me.settings(block)
        assert me.json("status", "--host", "local")["hosts"][0]["error"] is None
    elif "command = " in block:
        assert me.run("sweep", "--list", me.write("doc.toml", block)).stdout.count("\n") == 4
    else:
        me.settings(block)
        assert "direct.py" in me.run("--basic", "probe.py", ddp=2).stdout


def test_every_flag_and_verb_is_described():
    manual = "".join(page.read_text() for page in PAGES)
    flags = {*FLAGS, *(name for verb in VERBS for name in help.flags_of(verb))}
    assert [name for name in flags if f"--{name}" not in manual] == []
    assert [verb for verb in VERBS if f"`{verb}" not in manual] == []


def test_links_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\(([^)#]+)", page.read_text())
    ]
    assert len(links) > 20
    assert [link for page, link in links if not (page.parent / link).exists()] == []
