"""On a narrow terminal, what was asked for and what differs stays. What is left out is named."""

NARROW = {"COLUMNS": "80"}


def test_a_sweeps_jobs_show_what_differs(me):
    me.write("train.py", "raise ValueError('the batch is empty, and has been for a while')")
    grid = "model_name = ['resnet50_pretrained']\nweight_decay = [0.0001]\nlr = [0.125, 0.375]"
    me.run("sweep", me.write("s.toml", f"command = 'train.py'\n[grid]\n{grid}"), "--wait", code=1)
    shown = me.run("jobs", "s", env=NARROW)
    assert "lr=0.125" in shown.stdout
    assert "lr=0.375" in shown.stdout
    assert max(map(len, shown.stdout.splitlines())) <= 80
    assert "no room for NAME, WHEN, PROJECT." in shown.stderr
    assert me.run("jobs", "s").stderr == ""


def test_diff_never_calls_two_commands_the_same(me):
    me.run("probe.py", "--key", "first")
    me.run("probe.py", "--key", "second")
    me.run("-O", "probe.py", "--key", "second")
    assert (
        me.run("diff", "1", "2").stdout
        == "the commands differ in a value that is hidden as a secret\n"
    )
    assert "+ -O probe.py" in me.run("diff", "2", "3").stdout
