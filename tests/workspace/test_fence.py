"""Whatever a job's programs set, the driver is shown only the job's GPUs."""

import json

import pytest
from bed import amd

# For each value, and each way to set it: what libc's getenv then gives, as the driver reads it.
ASK = """
    import ctypes, json, os, subprocess, sys
    libc, name = ctypes.CDLL(None), sys.argv[1].encode()
    libc.getenv.restype = ctypes.c_char_p
    if sys.argv[2] == "child":
        sys.exit(print(libc.getenv(name).decode(), end=""))
    child, own = [sys.executable, "-S", __file__, name, "child"], libc.getenv(name)
    def in_child(env):
        return subprocess.check_output(child, env=env)
    def after(call, *words):
        call(*words)
        return libc.getenv(name)
    def seen(value):
        if value is None:
            yield after(libc.unsetenv, name)
            yield in_child({})
            return
        yield after(libc.setenv, name, value.encode(), 1)
        yield in_child(None)  # So it is applied twice.
        yield after(libc.setenv, name, own, 1) and after(os.environ.update, {name.decode(): value})
        yield after(libc.putenv, name + b"=" + value.encode())
        yield in_child({name: value})
        line = b"%s=%s printenv %s" % (name, value.encode(), name)
        yield subprocess.check_output(line, shell=True)
    values = json.loads(sys.argv[2])
    print(json.dumps([sorted({got.decode().strip() for got in seen(value)}) for value in values]))
"""
TABLE = {
    "4 5": {"5": "5", "0,1": "4,5", "1": "5", "2": "4", "0,1,2,3": "4,5", None: "4,5"}
    | {"": "", "-1": "-1"},
    "1 2": {"1": "1", "0": "2"},
    "none": {"0": ""},
}


def ask(me, gpus, *flags, name="CUDA_VISIBLE_DEVICES"):
    me.write("ask.py", ASK)
    job = me.run(*flags, "--gpus", *gpus.split(), "--", "ask.py", name, json.dumps([*TABLE[gpus]]))
    assert json.loads(job.stdout) == [[given] for given in TABLE[gpus].values()]
    return job


@pytest.mark.parametrize("gpus", TABLE)
def test_each_row_of_the_table_holds_and_is_said_once(me, gpus):
    job = ask(me, gpus)
    for said in (job.stderr, me.log()):
        assert said.count("tpython: CUDA_VISIBLE_DEVICES was set to") == 1


@pytest.mark.parametrize("flags", ["--new_dir 0", "--cwd copy", "--cpu_range none"])
def test_it_holds_however_the_code_is_frozen(me, flags):
    ask(me, "4 5", *flags.split())


def test_it_holds_on_amd(me, lab):
    amd.AmdServer(lab, kfd_order=(0, 1, 2, 3))
    ask(me, "1 2", name="HIP_VISIBLE_DEVICES")


def test_the_order_that_gives_the_numbers_their_meaning_stays(me):
    me.write("ask.py", ASK)
    values = json.dumps(["FASTEST_FIRST", "PCI_BUS_ID", "", None])
    job = me.run("--gpus", 4, "--", "ask.py", "CUDA_DEVICE_ORDER", values)
    assert json.loads(job.stdout) == [["PCI_BUS_ID"]] * 4
    assert job.stderr.count("tpython: CUDA_DEVICE_ORDER was set to FASTEST_FIRST") == 1


def test_an_order_in_the_callers_shell_is_replaced(me):
    me.env["CUDA_DEVICE_ORDER"] = "FASTEST_FIRST"
    assert me.probe("--gpus", 4, "probe.py")["env"]["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


def test_a_uuid_names_only_the_jobs_own_gpu(me, lab):
    uuids = [(lab.sim / f"gpu/{gpu}/uuid").read_text().strip() for gpu in range(8)]
    line = "for gpu; do CUDA_VISIBLE_DEVICES=$gpu printenv CUDA_VISIBLE_DEVICES; done"
    job = me.run("exec", "--gpus", 4, 5, "--", "sh", "-c", line, "sh", uuids[5], uuids[0])
    assert job.stdout.split() == ["5", "4"]


def test_a_job_that_sets_nothing_is_told_nothing_and_basic_has_no_fence(me):
    assert "VISIBLE" not in me.run("exec", "sh", "-c", "bash -c true; python -c pass").stderr
    assert "LD_PRELOAD" not in me.run("--basic", "probe.py").stdout


@pytest.mark.parametrize("command", ["tpython", "python -m tpython"])
def test_a_tpython_inside_a_job_is_let_go(me, command):
    line = f"{command} --gpus 6 --force probe.py"
    inner = me.probe("exec", "--gpus", "none", "--", "sh", "-c", line)
    assert inner["gpus"] == "6"
    assert inner["env"]["LD_PRELOAD"].count("libtpython") == 1
