"""The preloaded library runs inside other people's programs, and must never disturb them."""

import glob
import os
import random
import shutil
import subprocess
import sys

import pytest
from bed import needs
from bed.lab import REPOSITORY

sys.path.append(str(REPOSITORY))
import hatch_build

SOURCE = REPOSITORY / hatch_build.FOLDER
STORM = """
    #include <pthread.h>
    #include <signal.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <sys/time.h>
    #include <sys/wait.h>
    #include <fcntl.h>
    #include <unistd.h>
    static char *words[40003] = {"./count.sh"};
    static void on_signal(int number) { close(open("state.json", O_WRONLY | O_TRUNC)); }
    static void start(void) {
        int status;
        pid_t pid = vfork();
        if (!pid) _exit(execv(words[0], words));
        while (waitpid(pid, &status, 0) < 0) continue;
        if (status) exit(3);
    }
    static void *many_arguments(void *unused) {
        for (int at = 1; at <= 40000; at++) words[at] = "a";
        rename("conf", "moved");
        start();
        return NULL;
    }
    int main(int count, char **how) {
        if (*how[1] == 's') {
            signal(SIGALRM, on_signal);
            setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, NULL);
            for (int round = 0; round < 100; round++) start();
            return 0;
        }
        pthread_t thread;
        pthread_attr_t small;
        pthread_attr_init(&small);
        pthread_attr_setstacksize(&small, sysconf(_SC_THREAD_STACK_MIN) + 8192);
        return pthread_create(&thread, &small, many_arguments, NULL) || pthread_join(thread, NULL);
    }
"""


def shell(me, text):
    return me.spawn("sh", "-ec", text).finish()


def queued_then_edited(me, edit, *words, env=None):
    """Runs a job whose project was edited while it waited, and returns its output's lines."""
    job_id = me.run("exec", "--queue", "--hold", "--", *words, env=env).stdout.strip()
    shell(me, edit)
    me.run("release", job_id)
    me.run("wait", job_id)
    return [line for line in me.log().splitlines() if not line.startswith("tpython: ")]


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_dlopen_still_searches_the_runpath_of_its_caller(me, level):
    """That is how torch finds cuDNN."""
    hatch_build.compile_library(["cc"], me.home / "libtpython.so", level)
    me.write("inner.c", "int answer = 42;")
    me.write("outer.c", '#include <dlfcn.h>\nint finds() { return !!dlopen("libinner.so", 2); }')
    me.write("main.c", "int finds(void); int main(void) { return !finds(); }")
    shell(
        me,
        """mkdir private; cc -shared -fPIC inner.c -o private/libinner.so
        cc -shared -fPIC outer.c -o outer.so -ldl '-Wl,--enable-new-dtags,-rpath,$ORIGIN/private'
        cc main.c ./outer.so -o main""",
    )
    env = {"LD_PRELOAD": str(me.home / "libtpython.so"), "TPYTHON_NOTES": str(me.home)}
    assert me.spawn("./main", env=env).finish().stderr == ""
    me.run("exec", "./main")


def test_the_users_own_preloaded_allocator_stays_first(me):
    if not (found := glob.glob("/usr/lib/*/libjemalloc.so.2")):
        needs.lacking("needs jemalloc")
    me.write("net.py", "print('submitted', 'jemalloc' in open('/proc/self/maps').read())")
    words = ("sh", "-c", "python net.py; echo ${LD_PRELOAD%%:*}")
    lines = queued_then_edited(me, "echo > net.py", *words, env={"LD_PRELOAD": found[0]})
    assert lines == ["submitted True", found[0]]


@pytest.mark.parametrize(("how", "lines"), [("signals", ["0"] * 100), ("thread", ["40000"])])
def test_vfork_under_signals_and_many_arguments_on_a_small_stack(me, how, lines):
    me.write("../storm.c", STORM)
    me.write("count.sh", "#!/bin/sh\necho $#\n").chmod(0o755)
    for name in ("state.json", "conf/a.yaml"):
        me.write(name, "1")
    shell(me, "cc -pthread ../storm.c -o ../storm")
    edit = "echo 'echo edited' > count.sh; echo 22 | tee state.json conf/a.yaml"
    assert queued_then_edited(me, edit, "../storm", how) == lines


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs x86-64")
def test_a_32_bit_child_runs_without_the_library_and_the_log_says_so(me):
    me.write("../old.c", 'int puts(char *); int main() { return !puts("32 bits"); }')
    if me.spawn("cc", "-m32", "../old.c", "-o", "../old").finish(None).code:
        needs.lacking("needs gcc-multilib")
    job = me.run("exec", "sh", "-c", "../old; ../old")
    assert (job.stdout, "ld.so" in job.stderr) == ("32 bits\n" * 2, False)
    assert job.stderr.count("old cannot load tpython's library, so it is not frozen") == 1


def test_a_container_without_the_home_is_started_without_the_library(me):
    me.write("../bin/apptainer", '#!/bin/sh\necho "preload=$LD_PRELOAD"').chmod(0o755)
    job = me.run("exec", "../bin/apptainer", "exec", "--no-home", "a.sif", "true")
    assert job.stdout == "preload=\n"
    assert "apptainer cannot load tpython's library" in job.stderr


def test_a_library_that_does_not_load_stops_every_start_but_an_unfrozen_one(me):
    me.write("../run.sh", me.run("--taskset_debug", "probe.py").stdout)
    assert not me.state.exists()
    me.run("probe.py")
    assert "loads" in me.run("doctor", "--probe", code=None).stdout
    next(me.state.glob("runtimes/*/tpython/workspace/preload/*.so")).write_bytes(b"damaged")
    for job in (me.start("probe.py"), me.spawn("bash", "../run.sh")):
        assert job.finish(125).stdout == ""
        assert "does not load" in job.stderr
        assert "--new_dir 0" in job.stderr
        assert "Traceback" not in job.stderr
    unfrozen = me.run("--new_dir", 0, "probe.py")
    assert "nothing keeps the job on its GPUs" in unfrozen.stderr
    assert "ld.so" not in unfrozen.stderr


def test_a_home_with_a_space_and_a_colon(me):
    me.env["TPYTHON_HOME"] = str(me.home / "my state: new")
    me.write("a.sh", "echo submitted")
    assert queued_then_edited(me, "echo > a.sh", "sh", "a.sh") == ["submitted"]
    for link in glob.glob(f"/var/tmp/.tpython-links-{os.getuid()}/*"):
        if os.readlink(link).startswith(str(me.home)):
            os.unlink(link)


def random_paths(chance, top):
    parts = [*"a b link up loop gone . .. .. a.py".split(), "", "é", "x" * 255, "y" * 700]
    for _ in range(3000):
        start = chance.choice(["", "", "/", f"{top}/", "/workspace/gone/"])
        yield start + "/".join(chance.choices(parts, k=chance.randint(1, 7)))


def damaged_forms(chance, whole):
    for _ in range(300):
        content = bytearray(whole)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(24 if chance.random() < 0.3 else len(content))
            content[at] = chance.choice([0, 255, 47, chance.randrange(256)])
        yield content[: chance.choice([None, None, chance.randrange(len(content))])]


def test_random_paths_and_damaged_indexes_under_address_sanitizer(me):
    chance, top, program = random.Random(17), me.project, me.home / "harness"
    sources = [REPOSITORY / "tests/workspace/harness.c", SOURCE / "system.c", SOURCE / "index.c"]
    flags = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-I{SOURCE}"]
    subprocess.run(["cc", *flags, *sources, "-o", program], check=True)
    me.write("a/b/a.py")
    for name, target in (("link", "a/b"), ("a/up", ".."), ("loop", "loop")):
        (top / name).symlink_to(target)
    me.queue("--hold", "probe.py")
    whole = shutil.copy(me.workspaces()[0] / "frozen.index", me.home / "index")
    indexes = [whole]
    for number, content in enumerate(damaged_forms(chance, whole.read_bytes())):
        indexes.append(me.home / f"index-{number}")
        indexes[-1].write_bytes(content)
    paths = list(random_paths(chance, top))
    (me.home / "paths").write_text("".join(f"{path}\0" for path in paths))
    options = {"ASAN_OPTIONS": "detect_leaks=0"}
    runs = [[me.home / "paths", *indexes[:10]], [os.devnull, *indexes]]
    first, second = (me.spawn(program, *words, env=options).finish().stdout for words in runs)

    compared = 0
    for path, real in zip(paths, first.split("\0"), strict=False):
        folder, name = os.path.split(os.path.join(top, path))
        if path and len(path) < 500 and os.path.isdir(folder):
            assert real == os.path.normpath(os.path.join(os.path.realpath(folder), name)), path
            compared += 1
    assert compared > 300
    verdicts = second.split("\0")[:-1]
    assert (verdicts[0], len(verdicts)) == ("1", 301)
    assert 50 < verdicts.count("0") < 300
