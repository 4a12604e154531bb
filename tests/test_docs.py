"""Every command in the manual runs, every output in it is true, and it names every flag.

A block's language says what it is: `sh` has commands, `console` has commands with their output,
`bash` has the project's own scripts, and `text` has no command.
"""

import os
import re
import shutil

import pytest
from bed import machines, needs
from bed.lab import BIN, REPOSITORY, until

from tpython.cli import help
from tpython.cli.verbs import VERBS
from tpython.config.flags import FLAGS

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
FENCE = r"(?ms)^ *```(\w*)\n(.*?)^ *```"
# What stands for the reader's own words in a sentence.
PLACEHOLDERS = {"ID": "1", "NAME": "lr", "VERB": "jobs", "N": "2", "ddpN": "ddp2"}
OTHER_PROGRAMS = ("accelerate", "deepspeed", "apptainer", "docker")


def blocks(page, language):
    return [block for kind, block in re.findall(FENCE, page.read_text()) if kind == language]


def every_block(language):
    return [pytest.param(p.stem, block, id=p.stem) for p in PAGES for block in blocks(p, language)]


def prose(page):
    return re.sub(FENCE, "", page.read_text())


@pytest.fixture
def examples(me):
    ignored = shutil.ignore_patterns("runs", "results")
    shutil.copytree(REPOSITORY / "examples", me.project, dirs_exist_ok=True, ignore=ignored)
    return me


@pytest.mark.parametrize(("page", "block"), every_block("sh"))
def test_commands_run(examples, lab, request, page, block):
    needs.torch()
    if page == "servers":
        request.getfixturevalue("servers")
    if page == "slurm":
        lab.remove_gpus()
        examples.env["SLURM_CONF"] = request.getfixturevalue("cluster")
    ran = examples.spawn("bash", "-e", "-c", block, env={"HF_TOKEN": "hf_made_up_token"})
    assert "Traceback" not in ran.finish(patience=240).stderr


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "console")], ids=lambda p: p.stem)
def test_output_is_true(examples, lab, page):
    def plain(output):
        varying = r"[\d.]+s\b|\b[0-9a-f]{7}\b|(?<=until )[\w ]*\d\d:\d\d"
        return re.sub(varying, "...", re.sub(rf"\b{examples.name}\b", "USER", output)).split()

    def said(command):
        return examples.spawn("bash", "-c", f"exec 2>&1; {command}").finish(None).stdout

    lab.install(machines.server())  # Its cores are not this host's, so jobs are not pinned.
    examples.settings("[launch]\ncpu_range = 'none'")
    steps = re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n|\n)*)", "".join(blocks(page, "console")))
    assert steps
    for command, shown in steps:
        if command == "tpython status":  # The queued jobs take a moment to start.
            until(
                lambda s=shown: plain(said("tpython status")) == plain(s),
                lambda: said("tpython status"),
            )
        else:
            assert plain(said(command)) == plain(shown), command


def test_commands_in_sentences_and_tables_run(examples):
    """Launches are only printed, since they may need a framework or a cluster."""
    needs.torch()
    found = (re.findall(r"`((?:\w+=\w+ )?tpython\w* [^`]+)`", prose(page)) for page in PAGES)
    commands = sorted({" ".join(one.split()) for some in found for one in some})
    assert len(commands) > 20
    for name in OTHER_PROGRAMS:
        examples.write(f"bin/{name}", "#!/bin/sh").chmod(0o755)
    examples.env["PATH"] += f":{examples.project}/bin"
    examples.run("sweep", "lr.toml", "--wait")
    examples.run("sweep", "train.py", "--set", "seed=1", "--wait")
    for command in commands:
        command = re.sub(r"ddpN|\b[A-Z]+\b", lambda m: PLACEHOLDERS.get(m[0], m[0]), command)
        verb = re.search(r"tpython\w* (\S+)", command)[1]
        if verb == "exec" or verb not in (*VERBS, "help", "_step"):
            command = re.sub(r"tpython\w*( exec)?", r"\g<0> --basic", command, count=1)
        ran = examples.spawn("bash", "-c", command).finish(None)
        needs_another_state = verb in ("attach", "release", "_step") or "s2:" in command
        assert "unknown flag" not in ran.stderr, command
        assert "Traceback" not in ran.stderr, command
        assert ran.code == 0 or needs_another_state, (command, ran.stderr)


def test_the_demo_trains_every_time_and_installs_nothing_again(me, lab):
    if not (BIN.parent / "installed-tpython").exists():
        pytest.skip("needs an environment that scripts/setup made")
    lab.remove_gpus()
    env = {"VENV": str(BIN.parent), "PIP_NO_INDEX": "1"}
    ran = me.spawn(REPOSITORY / "scripts/demo", env=env).finish(patience=240)
    assert "installing" not in ran.stderr
    assert len(re.findall(r"rank \d of 4 on", ran.stdout)) == 4
    assert "step 20: loss" in ran.stdout
    assert re.search(r"(?s)reserved.*LR = 0.5\n.*the job reads LR = 0.001\n", ran.stdout)
    assert "resumed" not in ran.stdout


def test_no_command_stands_outside_a_block_that_is_run():
    for page in PAGES:
        assert not re.findall(r"(?m)^\n {4,}\S.*", prose(page)), page
        kinds = {kind for kind, _ in re.findall(FENCE, page.read_text())}
        assert kinds <= {"sh", "console", "bash", "toml", "python", "text"}, page
        for line in "".join(blocks(page, "bash")).splitlines():
            assert os.access(REPOSITORY / re.search(r"scripts/\S+", line)[0], os.X_OK), line
        for block in blocks(page, "python"):
            assert block in (REPOSITORY / "examples/train.py").read_text()


@pytest.mark.parametrize(("page", "block"), every_block("toml"))
def test_files_parse(examples, page, block):
    if "hydra.run.dir" in block:
        sweep = examples.write("doc.toml", f"{block}[grid]\nx = [1]")
        assert "x=1" in examples.run("sweep", "--list", sweep).stdout
    elif page == "sweeps":
        listed = examples.run("sweep", "--list", examples.write("doc.toml", block)).stdout
        assert listed.count("train.py") == (6 if block in examples.read("lr.toml") else 4)
    elif page == "workspace":
        examples.write(".tpython.toml", block)
        assert "train.py" in examples.run("--basic", "train.py").stdout
    else:
        examples.settings(block)
        assert examples.json("status", "--host", "local")["hosts"][0]["error"] is None


def test_the_example_policy_applies(examples):
    examples.settings(examples.read("site.toml"))
    assert "--account=vision" in examples.run("--slurm", "--basic", "train.py").stdout


def test_every_flag_and_verb_is_described():
    manual = "".join(page.read_text() for page in PAGES)
    flags = {*FLAGS, *(name for verb in VERBS for name in help.flags_of(verb))}
    assert [name for name in flags if f"--{name}" not in manual] == []
    assert [verb for verb in VERBS if f"`{verb}" not in manual] == []


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", prose(page))
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for page in (*PAGES, REPOSITORY / "CHANGELOG.md"):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)
