"""tpython's login is as good as one by hand, whatever the shell and ~/.ssh/config are."""

import json
import re
import shutil

import pytest
from bed import needs
from bed.lab import AWKWARD, BIN, until
from bed.servers import logins_of

RETURN_EARLY = "case $- in *i*) ;; *) return ;; esac\n"
# A shell, and the files in which its user sets DATA and unsets SSH_CLIENT.
PROFILES = {
    "bash": {".profile": "echo hello; export DATA=/data; unset SSH_CLIENT"},
    "bash, as Ubuntu sets it up": {
        ".profile": ". ~/.bashrc",
        ".bashrc": f"{RETURN_EARLY}export DATA=/data; unset SSH_CLIENT",
    },
    "bash, which starts another program if interactive": {
        ".profile": "export DATA=/data; unset SSH_CLIENT; . ~/.bashrc",
        ".bashrc": f"{RETURN_EARLY}exec false",
    },
    "zsh": {".zshrc": "printf hello; export DATA=/data; unset SSH_CLIENT"},
    "tcsh": {".cshrc": "echo -n hello\n", ".login": "setenv DATA /data\nunsetenv SSH_CLIENT\n"},
}


def set_login_shell(server, shell, files):
    needs.programs(shell)
    accounts = server.folder / "passwd"
    accounts.write_text(accounts.read_text().replace("/bin/bash", shutil.which(shell)))
    for name, content in files.items():
        (server.home / name).write_text(content)


def configure_ssh(servers, lines):
    config = servers.folder / "ssh_config"
    config.write_text(f"{lines}\n{config.read_text()}")


@pytest.mark.parametrize("kind", PROFILES)
def test_a_job_has_the_environment_of_a_login(me, servers, kind):
    server = servers["s1"]
    set_login_shell(server, kind.partition(",")[0], PROFILES[kind])
    seen = me.probe("--host", "s1", "probe.py", *AWKWARD)
    assert (seen["args"], seen["env"]["DATA"]) == (AWKWARD, "/data")
    assert "SSH_CLIENT" not in seen["env"]
    assert [path for path in server.home.glob(".*history") if path.read_text()] == []


@pytest.mark.parametrize(
    ("shell", "file", "content"),
    [
        ("tcsh", ".login", "setenv PATH $HOME/tools:$PATH\n"),
        ("zsh", ".zshrc", "printf hello; PATH=~/tools:$PATH"),
    ],
)
def test_tpython_is_found_on_the_path_of_a_login(me, servers, shell, file, content):
    server = servers["s1"]
    set_login_shell(server, shell, {file: content})
    server.commands.rename(server.home / "tools")
    servers.before_each_login(f"exec < <(sed -u 's|^{BIN}/tpython$|none|')")  # It is elsewhere.
    assert me.json("status", "--host", "s1")["hosts"][0]["error"] is None


def test_a_venv_is_activated_by_its_own_script(me, servers):
    prefix = servers["s1"].home / "my env"
    me.spawn(BIN / "python", "-m", "venv", "--without-pip", prefix).finish()
    with (prefix / "bin/activate").open("a") as script:
        script.write("echo active; export DATA=$VIRTUAL_ENV/data\n")
    servers.settings(s1='python = "~/my env/bin/python"')
    env = me.probe("--host", "s1", "probe.py")["env"]
    assert (env["VIRTUAL_ENV"], env["DATA"]) == (str(prefix), f"{prefix}/data")
    found = me.run("exec", "--host", "s1", "--", "python", "-c", "import sys; print(sys.prefix)")
    assert found.stdout == f"{prefix}\n"
    (prefix / "bin/activate").write_text("exit 1")
    assert f"cannot load the environment {prefix}" in me.refused(
        "--host", "s1", "probe.py", code=125
    )


def test_a_conda_environment_gives_its_variables_and_replaces_the_logins(me, servers):
    server = servers["s1"]
    files = {
        ".profile": "export CONDA_PREFIX=~/base OF_BASE=1",
        "base/etc/conda/deactivate.d/a.sh": "unset OF_BASE",
        "ssl/etc/conda/activate.d/a.sh": "[[ -d $CONDA_PREFIX ]] && export CUDA_HOME=$CONDA_PREFIX",
        "ssl/etc/conda/env_vars.d/a.json": json.dumps({"A": "package", "B": "package"}),
        "ssl/conda-meta/state": json.dumps({"env_vars": {"B": "it's $mine", "C": "***unset***"}}),
    }
    for name, content in files.items():
        server.write(f"../{name}", content)
    (server.home / "ssl/bin").mkdir()
    (server.home / "ssl/bin/python").symlink_to((BIN / "python").resolve())
    servers.settings(s1='python = "~/ssl/bin/python"')
    env = me.probe("--host", "s1", "--env", "A", "probe.py", env={"A": "typed"})["env"]
    expected = {"CUDA_HOME": f"{server.home}/ssl", "CONDA_DEFAULT_ENV": "ssl", "OF_BASE": None}
    expected |= {"A": "typed", "B": "it's $mine", "C": None}
    assert {name: env.get(name) for name in expected} == expected


@pytest.mark.parametrize("route", ["ProxyJump s3", "ProxyCommand ssh -W %h:%p s3"])
def test_a_jump_host_that_wants_a_password_is_sent_none(me, servers, route):
    jump = servers["s3"]
    configure_ssh(servers, f"Host s1\n{route}")
    assert me.run("exec", "--host", "s1", "--", "hostname").stdout == "s1\n"
    jump.power_off()
    config = jump.folder / "sshd_config"
    config.write_text(f"AuthenticationMethods password\nLogLevel VERBOSE\n{config.read_text()}")
    jump.boot()
    message = me.refused("--host", "s1", "probe.py", code=125)
    assert f"a jump host asks for a password (root@{jump.address}'s password)" in message
    log = jump.machine.wait_for("Connection closed by authenticating user").stderr
    assert (log.count("Connection from"), log.count("Failed")) == (1, 0)


def test_a_jump_hosts_refusal_is_shown_and_not_tried_again(me, servers):
    configure_ssh(servers, "Host s1\nProxyJump s3\nHost s3\nUser stranger")
    assert "Permission denied" in me.refused("--host", "s1", "probe.py", code=125)
    assert servers["s3"].machine.wait_for("Invalid user").stderr.count("Invalid user") == 1


def test_a_login_that_shares_our_connection_outlives_the_job(me, servers):
    server, socket = servers["s1"], servers.folder / "s1.socket"
    configure_ssh(servers, f"ControlMaster auto\nControlPath {socket}")
    job = me.start("--host", "s1", "hold.py").wait_for("started")
    (master,) = logins_of(job)
    session = server.start(BIN / "python", "-u", "project/hold.py", "leave").wait_for("started")
    assert server.machine.stderr.count("Accepted publickey") == 1
    server.write("go")
    job.finish()
    server.write("../leave")
    session.finish()
    until(lambda: not socket.exists())
    until(lambda: master not in me.lab.processes())


@pytest.mark.parametrize("shell", ["bash", "tcsh"])
def test_the_lines_that_doctor_prints_work_where_its_own_login_does(me, servers, shell):
    server = servers["s1"]
    set_login_shell(server, shell, dict.fromkeys((".bashrc", ".cshrc"), "printf hello; cd /run\n"))
    configure_ssh(servers, "RemoteCommand tmux attach\nRequestTTY force")
    # Its python3 makes an environment whose pip shows what it was given, and needs no network.
    pip = "#!/bin/sh\ncat $2/probe.py >~/installed; cp $0 ${0%/*}/tpython\n"
    server.write("../tools/pip", pip).chmod(0o755)
    python = '#!/bin/sh\n[ "$1" = -m ] && mkdir -p "$3/bin" && cp ~/tools/pip "$3/bin"\n'
    server.write("../tools/python3", python).chmod(0o755)
    for file, command in ((".bashrc", "PATH="), (".cshrc", "setenv PATH ")):
        with (server.home / file).open("a") as rc:
            rc.write(f"{command}{server.home}/tools:/usr/bin:/bin\n")
    me.commit()

    def paste(pattern):
        report = me.run("doctor", "--host", "s1", code=1, env={"COLUMNS": "80"}).stdout
        me.spawn("bash", "-c", re.search(pattern, report)[0]).finish()

    servers.settings(s1='python = "~/it\'s new!x/bin/python"')
    paste(r"ssh s1 .*venv.*")
    assert (server.home / "it's new!x/bin/pip").exists()
    servers.settings(s1='tpython = "~/none"')
    paste(r"git archive .*")
    assert (server.home / "installed").read_text() == me.read("probe.py")
    assert (server.commands / "tpython").resolve() == server.home / ".tpython/env/bin/tpython"


def test_the_lines_of_show_and_basic_work_where_its_own_login_does(me, servers):
    set_login_shell(servers["s1"], "tcsh", {".cshrc": "printf hello\n"})
    configure_ssh(servers, "RemoteCommand tmux attach\nRequestTTY force")
    me.write("save.py", "import sys; open('result.txt', 'w').write(sys.argv[1])")
    me.run("--host", "s1", "save.py", "first")
    line = me.run("--host", "s1", "--basic", "save.py", "it's!").stdout
    for pasted in (line, me.job("s1:1")["fetch"]):
        me.spawn("bash", "-c", pasted).finish()
    assert me.read("result.txt") == "it's!"


def test_a_job_that_writes_its_config_back_reads_the_next_edit(me, servers):
    me.write(
        "run.py", "x = open('config.json').read(); print(x); open('config.json', 'w').write(x)"
    )
    for content in ("1", "2", "3"):
        me.write("config.json", content)
        assert me.run("--host", "s1", "run.py").stdout == f"{content}\n"
