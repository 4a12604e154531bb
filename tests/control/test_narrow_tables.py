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


def test_diff_shows_how_two_commands_differ_or_says_what_it_left_out(me):
    for words in (["--key", "first"], ["--key", "second"], ["--password", "hunter22"]):
        me.run("probe.py", *words)
    me.run("-O", "probe.py", "--password", "hunter22")
    assert "+ probe.py --key second" in me.run("diff", "1", "2").stdout
    shown = me.run("diff", "3", "4")
    assert "+ -O probe.py" in shown.stdout
    assert "secret values in the commands are not compared" in shown.stderr
