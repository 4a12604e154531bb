"""What a tidy server does not have, and what tpython asks of a driver."""

import pytest
from bed import machines
from bed.lab import probes, until

# Enough of a CUDA build for `doctor --probe`. SHIFT makes CUDA count differently from NVML.
TORCH = """
    import os, types, simgpu
    __version__, version = "2.9", types.SimpleNamespace(cuda="13", hip=None)
    gpu = (int(simgpu.visible_gpu()) + int(os.environ.get("SHIFT", 0))) % 2
    def ones(size, device):
        simgpu.claim(500, gpu=gpu)
    class cuda:
        device_count = lambda: 1
        def get_device_properties(index):
            return types.SimpleNamespace(uuid=(simgpu.find_gpu(gpu) / "uuid").read_text()[4:-1])
"""


def uuid(lab, gpu):
    return (lab.sim / f"gpu/{gpu}/uuid").read_text().strip()


def test_a_desktop_leaves_a_gpu_free_and_a_renderer_does_not(me, lab):
    lab.occupy(me, 0, 596, "B", "gnome-remote-desktop-daemon")
    lab.occupy(me, 1, 21000, "G", "blender")
    lab.occupy(me, 2, 100, "G", "viewer")
    assert me.gpu_states()[:3] == ["free", "busy", "free"]
    me.settings("desktop_programs = ['blender']")
    assert me.gpu_states()[:3] == ["busy", "free", "free"]


def test_memory_of_no_process_names_the_setting(me, lab):
    lab.set("gpu/0/stray_mib", 600)
    assert "idle_gpu_mem" in me.refused("--gpus", "0", "probe.py", code=125)
    me.settings("idle_gpu_mem = '1G'")
    assert me.probe("--gpus", "0", "probe.py")["gpus"] == "0"


def test_the_drivers_reserve_is_not_booked(me):
    me.start("--gpus", "0", "--gpu_mem", "12G", "hold.py").wait_for("started")
    me.refused("--gpus", "0", "--gpu_mem", "12G", "probe.py", code=125)
    assert me.probe("--gpus", "0", "--gpu_mem", "11G", "probe.py")["gpus"] == "0"
    assert me.probe("--gpus", "1", "--gpu_mem", "24G", "probe.py")["gpus"] == "1"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("reset", "requires a reset"), ("hang", "not answer"), ("fallen", "is lost")],
)
def test_a_sick_gpu_is_never_used_and_later_ones_go_by_uuid(me, lab, fault, cause):
    lab.set(f"gpu/2/{fault}", "")
    assert me.gpu_states() == ["free"] * 2 + ["unknown"] + ["free"] * 5
    assert cause in me.refused("--gpus", "2", "probe.py", code=125)
    assert cause in me.run("doctor", code=1).stdout
    assert me.probe("--gpus", "1", "probe.py")["gpus"] == "1"
    result = me.run("--gpus", "1", "5", "probe.py")
    assert probes(result.stdout)[0]["gpus"] == f"{uuid(lab, 1)},{uuid(lab, 5)}"
    assert "by UUID" in result.stderr


@pytest.mark.parametrize("how", ["--queue", "--wait"])
def test_a_gpu_that_falls_sick_while_a_job_waits_is_noticed(me, lab, how):
    me.start("--gpus", "5", "hold.py").wait_for("started")
    me.start(how, "--gpus", "5", "probe.py").wait_for("job 2")
    until(lambda: "reserved" in me.job(2)["reason"])
    lab.set("gpu/2/reset", "")
    me.write("go")
    me.run("wait", "2")
    assert probes(me.log(2))[0]["gpus"] == uuid(lab, 5)


@pytest.mark.parametrize("link", ["NV18", "PXB"])
def test_a_launch_makes_few_driver_calls(me, lab, link):
    links = [["X" if a == b else link for b in range(8)] for a in range(8)]
    lab.install(machines.runnable() | {"links": links})
    assert me.run("topology").stdout.count(link) >= 56
    (lab.sim / "calls").touch()
    me.run("--basic", "probe.py")
    assert 50 < len((lab.sim / "calls").read_text().split()) <= 190


def test_the_probe_checks_each_free_gpu_and_finds_a_wrong_one(me, lab):
    lab.install(machines.runnable(2))
    me.write(lab.sim / "lib/torch.py", TORCH)
    report = me.run("doctor", "--probe", env={"HF_TOKEN": "hf_hidden"}).stdout
    for words in (", as meant", "that was meant", "lists the job there"):
        assert report.count(words) == 2
    assert "hf_hidden" not in report
    wrong = me.run("doctor", "--probe", env={"SHIFT": "1"}, code=1).stdout
    assert f"got the device {uuid(lab, 1)}, but {uuid(lab, 0)} was meant" in wrong
    assert me.gpu_states() == ["free"] * 2


def test_the_probe_says_what_it_could_not_check(me, lab):
    lab.install(machines.runnable(1))
    me.write(lab.sim / "lib/torch.py", "raise ModuleNotFoundError(name='torch')")
    assert "has no torch" in me.run("doctor", "--probe").stdout
    lab.remove_gpus()
    report = me.run("doctor", "--probe").stdout
    assert "none could be checked" in report
    assert "as meant" in report
