"""Every program of a job sees one project: the frozen one, with the job's own writes."""

import pytest
from bed import oracle
from bed.oracle import Case

CONFIG, NEW_CONFIG = {"c.yaml": "lr: 1\n"}, "echo 'lr: 22' > c.yaml"
MODEL, NEW_MODEL = {"model.py": "V = 1\n"}, "echo 'V = 22' > model.py"
SHOW_CONFIG, SHOW_MODEL = "print(open('c.yaml').read())", "import model; print(model.V)"
STATIC_EDITOR = (
    "echo 'int main(int n, char **v) { return write(creat(v[1], 0644), \"22\", 2) != 2; }'"
    " | cc -w -static -xc - -o ../edit"
)


def shell(text, files, edit="", script=SHOW_CONFIG, when="queued", setup=""):
    return Case(script, files | {"run.sh": f"{text}\n"}, edit, when, ("bash", "run.sh"), setup)


CASES = {
    "links that the job makes to an edited config": Case(
        """
        os.mkdir("run"); os.symlink("../c.yaml", "run/used.yaml")
        os.remove("best.yaml"); os.symlink(HERE / "run/used.yaml", "best.yaml")
        pause()
        os.link("c.yaml", "run/kept.yaml")
        print([open(name).read() for name in ("run/used.yaml", "best.yaml", "run/kept.yaml")])
        os.remove("run/kept.yaml")
        """,
        CONFIG | {"best.yaml": "none yet"},
        NEW_CONFIG,
    ),
    "a link to a config that the job then writes": Case(
        f"""
        os.symlink("c.yaml", "used.yaml"); os.symlink("loop.yaml", "loop.yaml")
        open("used.yaml", "w").write("the job's")
        print(open("used.yaml").read(), os.path.exists("loop.yaml")); {SHOW_CONFIG}
        """,
        CONFIG,
    ),
    **{
        f"a checkout replaces the working folder before {first}": Case(
            f"""
            os.chdir("study"); pause()
            print({first})
            print(open("../study/c.yaml").read(), os.listdir() != [])
            """,
            {"study/c.yaml": "lr: 1"},
            "cp -r study saved; rm -r study; mv saved study",
        )
        for first in ("open('c.yaml').read()", "os.getcwd()", "open('last.pt', 'w').write('1')")
    },
    "the job removes its own working folder": Case(
        """
        os.chdir("study"); shutil.rmtree(HERE / "study")
        print(os.path.exists("c.yaml"), os.system("touch last.pt"))
        """,
        {"study/c.yaml": "lr: 1"},
    ),
    "a library saves in C over the last run's file": Case(
        """
        import ctypes
        libc = ctypes.CDLL(None)
        libc.write(libc.creat(b"model.json", 0o644), b"new model", 9)
        print(open("model.json").read())
        """,
        setup="echo last run > model.json",
    ),
    "a file that is renamed behind libc's back, as by Rust's tempfile": Case(
        """
        import tempfile
        fd, draft = tempfile.mkstemp(dir=".")
        os.write(fd, b"new model")
        subprocess.run(["../move"], input=draft.encode(), check=True)
        print(open("model.json").read())
        """,
        setup="""echo last run > model.json
        echo 'int main() { char a[999] = ""; read(0, a, 998); return rename(a, "model.json"); }' |
        cc -w -static -xc - -o ../move""",
    ),
    "sed beside a Python in the background": shell(
        'python -c \'import time; open("../up", "w"); time.sleep(60)\' & board=$!\n'
        "until [ -e ../up ]; do sleep 0.02; done; rm ../up\n"
        'for lr in 22 333; do sed -i "s/lr:.*/lr: $lr/" c.yaml; python main.py; done; kill $board',
        CONFIG,
    ),
    "sed after a Python that was killed": shell(
        "python -c 'import os; os.kill(os.getpid(), 9)' || sed -i s/1/22/ c.yaml; python main.py",
        CONFIG,
    ),
    "a child that is never waited for": Case(
        f"""
        subprocess.Popen("sed -i s/1/22/ c.yaml; touch done", shell=True)
        while not os.path.exists("done"): time.sleep(0.01)
        {SHOW_CONFIG}
        """,
        CONFIG,
    ),
    "a script that the job has edited": shell(
        "sed -i s/1/22/ inner.sh; bash inner.sh", {"inner.sh": "echo 1\n"}
    ),
    "a static program edits the file that it is given": shell(
        "../edit c.yaml; python main.py", CONFIG, setup=STATIC_EDITOR
    ),
    "an edit while a static program has another file": shell(
        "../edit c.yaml; python main.py", CONFIG | MODEL, NEW_MODEL, SHOW_MODEL, setup=STATIC_EDITOR
    ),
    "the machinery does not show in a shell": shell(
        'exec 2>&1; set -x; dirname "$(which python)"; export PYTHONPATH=$PWD; cd "$PYTHONPATH"\n'
        ". ./in.sh; mkdir -p a/b && cd $_; pwd; set +x; false | true; echo ${PIPESTATUS[@]}",
        {"in.sh": "echo $0 $BASH_SOURCE $LINENO\n"},
    ),
    "grep, cp, tar and Python read one config": shell(
        "grep lr c.yaml; cp c.yaml ../kept; cat ../kept; tar c c.yaml | tar xO; python main.py",
        CONFIG,
        NEW_CONFIG,
    ),
    "sourced and nested scripts": shell(
        ". ./common.sh; echo $LR; bash inner.sh; sh < inner.sh",
        {"common.sh": "LR=1\n", "inner.sh": "echo 1\n"},
        "sed -i s/1/22/ common.sh inner.sh",
    ),
    "a compiler": shell(
        "cc -w a.c -o ../a; ../a",
        {"a.c": 'int main() { return !puts("1"); }'},
        "sed -i s/1/22/ a.c",
    ),
    "an emptied environment, and python -I": shell(
        "env -i /bin/cat c.yaml; python -I main.py", CONFIG, NEW_CONFIG
    ),
    "a script by its #! line": shell(
        "./s.sh", {"s.sh": "#!/bin/sh\necho $0 1\n"}, "rm s.sh", setup="chmod +x s.sh"
    ),
    "a script that is edited in place as it runs": shell(
        "python main.py\necho the end",
        {},
        "printf '# %060d\\necho other\\n' 0 > run.sh",
        "pause()",
        "pause",
    ),
    "an environment that the job activates": shell(
        ". ../venv/bin/activate; export PYTHONPATH=$PWD; python main.py",
        MODEL,
        NEW_MODEL,
        SHOW_MODEL,
        setup="python -m venv --without-pip ../venv",
    ),
    "another job generates the next run's config": Case(
        "print(open(sys.argv[1]).read())",
        CONFIG | {"gen.py": "open('c.yaml', 'w').write('lr: 22')"},
        "tpython --gpus none gen.py",
        "queued",
        ("python", "main.py", "c.yaml"),
    ),
    "an edit while a service runs": Case(
        "child = subprocess.Popen(['sleep', '60']); pause(); child.kill(); child.wait(); "
        + SHOW_MODEL,
        MODEL,
        NEW_MODEL,
    ),
    "bytecode under PYTHONPYCACHEPREFIX": shell(
        "PYTHONPYCACHEPREFIX=../cache python main.py; rm -r ../cache",
        MODEL,
        "echo 'V = 2' > model.py; PYTHONPYCACHEPREFIX=../cache python -c 'import model'",
        SHOW_MODEL,
    ),
    "a database": Case(
        """
        import sqlite3
        one, two = sqlite3.connect(HERE / "study.db"), sqlite3.connect("study.db")
        one.execute("create table t (x)"); one.commit()
        print(two.execute("select name from sqlite_master").fetchall()); os.remove("study.db")
        """
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_as_without_tpython(me, python, name):
    oracle.check(me, CASES[name], python)
