"""The help is short, and complete on request."""

from tpython.cli.verbs import VERBS
from tpython.config.flags import FLAGS


def test_the_help_fits_a_screen(me):
    lines = me.run("--help").stdout.splitlines()
    assert len(lines) <= 45
    assert max(map(len, lines)) <= 100
    assert me.run().stdout.splitlines() == me.run("help").stdout.splitlines() == lines


def test_the_whole_help_has_every_verb_and_flag(me):
    shown = me.run("--help=all").stdout
    assert [verb for verb in VERBS if f"\n  {verb} " not in shown] == []
    assert [name for name in FLAGS if f"--{name} " not in shown] == []
    own, inherited = shown.split("From TaskSet.py:")
    assert "--try_add_wandb" in inherited
    assert "--try_add_wandb" not in own


def test_help_with_a_verb_is_that_verbs_help(me):
    for verb in ("sweep", "exec", "kill"):
        assert me.run("help", verb).stdout == me.run(verb, "--help").stdout
    assert "--max_parallel" in me.run("help", "sweep").stdout
    assert "Did you mean sweep?" in me.refused("help", "swep", code=2)
