"""Random file operations, and random edits, with plain python as the oracle."""

import os
import random

import pytest
from bed import oracle
from bed.oracle import Case

SEEDS = range(int(os.environ.get("SEEDS", "8")))
WRITER = """
    #include <fcntl.h>
    #include <stdio.h>
    #include <string.h>
    #include <unistd.h>
    int main(int count, char **words) {
        const char *how = words[1], *path = words[2], *text = words[3];
        if (!strcmp(how, "creat")) return write(creat(path, 0644), text, strlen(text)) < 0;
        FILE *file = fopen(strcmp(how, "rename") ? path : "../draft", strcmp(how, "a") ? "w" : "a");
        if (!file || fputs(text, file) < 0 || fclose(file)) return 1;
        return !strcmp(how, "rename") && rename("../draft", path);
    }
"""
OPERATIONS = """
    import random
    def operate(seed, count):
        chance = random.Random(seed)
        for _ in range(count):
            one, two = (chance.choice([str(HERE) + "/", ""]) + chance.choice(NAMES) for _ in "ab")
            text = str(chance.random())[: chance.choice([1, 9])]
            step = chance.choice(STEPS)
            try:
                outcome = eval(step)
            except (OSError, shutil.Error) as error:
                outcome = type(error).__name__
            print(step, one, two, outcome, flush=True)
    def walk(top):
        return sorted(
            (at, sorted(a), sorted(b)) for at, a, b in os.walk(top) if ".git" not in at)
    def sh(line):
        done = subprocess.run(line, shell=True, capture_output=True)
        return done.returncode > 0, done.stdout
    NAMES = "a.py b.py c.json last.pt new.py pkg pkg/m.py pkg/d.yaml other other/m.py".split()
    READS = [
        "open(one).read()", "os.path.isfile(one) and os.path.getsize(one)", "walk('.')",
        "sh(f'cat {one}')", "sh(f'grep -c . {one}')", "sorted(os.listdir(one))",
    ]
    STEPS = [
        *READS * 2,
        "Path(one).write_text(text)", "open(one, 'r+').write(text)", "os.rename(one, two)",
        "os.remove(one)", "os.mkdir(one)", "shutil.rmtree(one)", "shutil.copy(one, two)",
        "sh(f'mv {one} {two}')", "sh(f'rm -rf {one}')", "sh(f'cp {one} {two}')",
        "sh(f'sed -i s/./{text}/ {one}')", "sh(f'echo {text} | tee {one}')",
        "sh(f'../writer creat {one} {text}')", "sh(f'../writer w {one} {text}')",
        "sh(f'../writer rename {one} {text}')",
    ]
    if sys.argv[2] == "alone":  # These act on an edited file as it is, as they should.
        STEPS += [
            "open(one, 'a').write(text)", "sh(f'echo {text} >> {one}')",
            "sh(f'../writer a {one} {text}')", "os.link(one, two)", "os.chmod(one, 0o750)",
            "os.symlink(os.path.abspath(one), two)", "oct(os.lstat(one).st_mode)",
        ]
    seed = int(sys.argv[1])
    operate(seed, 25)
    if seed >= 0:
        subprocess.run([sys.executable, __file__, str(-seed - 1), sys.argv[2]], check=True)
        operate(seed + 10**6, 25)
"""
FILES = {name: name for name in ("a.py", "b.py", "c.json", "last.pt", "pkg/m.py", "pkg/d.yaml")}


@pytest.fixture
def with_writer(me):
    me.write("../writer.c", WRITER)
    me.spawn("cc", "../writer.c", "-o", "../writer").finish()


@pytest.mark.parametrize("seed", SEEDS)
def test_random_operations_give_the_same_output_and_files(me, with_writer, python, seed):
    command = ("python", "main.py", str(seed), "alone")
    oracle.check(me, Case(OPERATIONS, FILES, command=command), python)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_operations_give_the_same_output_after_edits(me, with_writer, python, seed):
    edited = random.Random(seed).sample([name for name in FILES if name != "last.pt"], 3)
    edit = "".join(f"echo edit of {name} > {name}; " for name in edited)
    case = Case(OPERATIONS, FILES, edit, "queued", ("python", "main.py", str(seed), "edited"))
    plain, _ = oracle.run(me, case._replace(edit=""), wrapped=False, env=python)
    ours, _ = oracle.run(me, case, wrapped=True, env=python)
    assert ours.stdout.splitlines() == plain.stdout.splitlines()
    left = [body for _, body in oracle.tree(me.project).values()]
    assert [name for name in edited if f"edit of {name}\n".encode() not in left] == []


SURVEY = """
    import inspect, pkgutil
    pause()
    for found in pkgutil.walk_packages([str(HERE)]):
        if found.name != "main":
            module = importlib.import_module(found.name)
            print(module.__file__, module.NAME, inspect.getsource(module))
            print(os.path.getsize(module.__file__), open(module.__file__).read())
    print(sorted(glob.glob("pkg/**/*.yaml", recursive=True)), (HERE / "pkg/sub/a.yaml").read_text())
    if not sys.argv[1:]:
        sys.stdout.flush()
        subprocess.run([sys.executable, "main.py", "child"], check=True)
"""


@pytest.mark.parametrize("seed", SEEDS)
def test_random_edits_after_submission_go_unnoticed(me, python, seed):
    chance = random.Random(seed)
    modules = ["a.py", "b.py", "pkg/__init__.py", "pkg/m.py", "pkg/sub/__init__.py", "pkg/sub/n.py"]
    files = {name: f"NAME = {name!r}\n" for name in modules} | {"pkg/sub/a.yaml": "1"}
    steps = [
        "echo 'NAME = 0' > {file}",
        "sed -i s/NAME/NAMF/ {file}",
        "rm {file}",
        "mv {file} {module}",
        "mv {file} $(dirname {file})/renamed.py",
        "rm -r {folder}",
        "mv {folder} {folder}2",
        "echo 'x(' > {folder}/added.py",
        "mkdir a; touch a/__init__.py",
        "rm -r {folder}; touch {folder}.py",
        "python -m compileall -q .",
    ]
    edits = [
        chance.choice(steps).format(
            file=chance.choice([*modules, "main.py"]),
            module=chance.choice(modules),
            folder=chance.choice(["pkg", "pkg/sub"]),
        )
        for _ in range(chance.randint(2, 7))
    ]
    edit = "".join(f"({step}) || true; " for step in edits)
    oracle.check(me, Case(SURVEY, files, edit, chance.choice(["queued", "pause"])), python)
