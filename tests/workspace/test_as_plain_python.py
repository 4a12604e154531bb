"""A job is the job that plain python would have run at the moment of submission."""

import pytest
from bed import oracle
from bed.oracle import Case

NET = {"net.py": "WIDTH = 1\n"}
EDIT_NET = "echo 'WIDTH = 512' > net.py"
CONFIG = {"conf/base.yaml": "depth: 1\n"}
EDIT_CONFIG = "echo 'depth: 50' > conf/base.yaml"
SHOW_NET = "import net; print(net.WIDTH, sys.argv)"


def shell_case(text, *command, script=SHOW_NET):
    files = {**NET, "jobs/run.sh": f"#!/bin/bash\n{text}\n"}
    edit = f"{EDIT_NET}; echo 'echo edited' > jobs/run.sh"
    return Case(
        script, files, edit, "queued", command or ("bash", "jobs/run.sh"), "chmod +x jobs/*"
    )


CASES = {
    "paths and names": Case(
        "print(__file__, sys.argv, sys.path[0], __spec__, os.getcwd(), type(__loader__))"
    ),
    "an archive of earlier outputs": Case(
        """
        import tarfile
        with tarfile.open(os.environ["HOME"] + "/all.tar", "w") as archive:
            archive.add(HERE / "runs", "runs")
            print([(member.name, member.size) for member in archive.getmembers()])
        """,
        setup="mkdir runs; echo weights > runs/a.pt",
    ),
    "the wrappers pass for the originals": Case(
        """
        import copy, inspect, pickle
        for function in (open, os.stat, os.listdir, os.open, os.rename, io.FileIO):
            print(function, function.__name__, pickle.loads(pickle.dumps(function)) is function)
            print(inspect.isbuiltin(function), copy.deepcopy(function) is function)
        print(os.scandir in os.supports_fd, os.stat in os.supports_follow_symlinks)
        print(isinstance(open(__file__, "rb", 0), io.FileIO), issubclass(io.FileIO, io.RawIOBase))
        """
    ),
    "errors of bad calls": Case(
        """
        for call in ("open()", "open(None)", "open('a\\\\0')", "os.stat()", "os.listdir(1.5)",
                     "os.rename('net.py')", "open('net.py', 'q')", "os.open('net.py', None)",
                     "os.remove('conf')", "os.rmdir('conf')", "open('net.py', 'x')", "open('conf')",
                     "subprocess.run(['no-such-program'])", "os.rename('nothing', 'net.py')"):
            try:
                eval(call)
            except Exception as error:
                print(repr(error))
        """,
        NET | CONFIG,
    ),
    "every way to read a file": Case(
        """
        pause()
        name = str(HERE / "conf/base.yaml")
        folder = os.open(HERE / "conf", os.O_RDONLY)
        print(open(name).read(), Path(name).read_bytes(), io.open_code(name).read())
        print(os.read(os.open(name, os.O_RDONLY), 99), io.FileIO(name).read(), open(name).name)
        print(os.read(os.open("base.yaml", os.O_RDONLY, dir_fd=folder), 99))
        print(open(os.fsencode(name)).read(), open(name, opener=os.open).read())
        print(os.path.getsize(name), Path(name).stat().st_size)
        print([entry.stat().st_size for entry in os.scandir(HERE / "conf")])
        """,
        CONFIG,
        EDIT_CONFIG,
    ),
    "every way to list a folder that has gone": Case(
        """
        pause()
        print(os.listdir("conf"), os.listdir(b"conf"), glob.glob("*/*.yaml"), os.path.isdir("conf"))
        print(list(os.walk("conf")), list(HERE.glob("**/*.yaml")), list(Path("conf").iterdir()))
        """,
        CONFIG,
        "rm -r conf",
    ),
    "package resources": Case(
        """
        pause()
        import importlib.resources, pkgutil
        print(pkgutil.get_data("pkg", "a.json"), importlib.resources.read_text("pkg", "a.json"))
        """,
        {"pkg/__init__.py": "", "pkg/a.json": "1"},
        "echo 22 > pkg/a.json",
    ),
    "an edit of the same size and time": Case(
        f"pause(); {SHOW_NET}",
        NET,
        "cp -p net.py ../old; echo 'WIDTH = 2' > net.py; touch -r ../old net.py",
    ),
    "bytecode of today's module": Case(
        f"pause(); {SHOW_NET}", NET, f"{EDIT_NET}; python -c 'import net'"
    ),
    "a new module shadows the standard library": Case(
        "pause(); import colorsys; print(colorsys.ONE_THIRD)", edit="echo 'x(' > colorsys.py"
    ),
    "a module run with -m": Case(
        "",
        {"pkg/__init__.py": "", "pkg/__main__.py": "print(__file__, __spec__.name)"},
        "rm -r pkg",
        "queued",
        ("python", "-m", "pkg"),
    ),
    "a folder run as a script": Case(
        "",
        {"app/__main__.py": "print(__file__)"},
        "echo 'x(' > app/__main__.py",
        "queued",
        ("python", "app"),
    ),
    "the source of a changed script": Case(
        """
        import inspect, runpy
        def train(): "as submitted"
        print(inspect.getsource(train), runpy.run_path("net.py")["WIDTH"], sorted(globals()))
        """,
        NET,
        f"{EDIT_NET}; echo 'x(' > main.py",
        "queued",
    ),
    "a linked folder of source outside the root": Case(
        "pause(); import lib.net; print(lib.net.WIDTH, lib.net.__file__)",
        edit="echo 'WIDTH = 512' > ../beside/net.py",
        setup="mkdir ../beside; echo 'WIDTH = 1' > ../beside/net.py; ln -s ../beside lib",
    ),
    "a linked file": Case(
        f"pause(); {SHOW_NET}; print(Path('net.py').resolve().read_text())",
        edit="echo 'WIDTH = 512' > ../beside/net.py",
        setup="mkdir ../beside; echo 'WIDTH = 1' > ../beside/net.py; ln -s ../beside/net.py .",
    ),
    "a config outside the root": Case(
        "print(open(sys.argv[1]).read(), sys.argv)",
        {"../beside/a.yaml": "1"},
        "echo 22 > ../beside/a.yaml",
        "queued",
        ("python", "main.py", "../beside/a.yaml"),
    ),
    "a child without our environment": Case(
        """
        pause()
        sys.stdout.flush()
        show = [sys.executable, "-c", "import net; print(net.WIDTH)"]
        subprocess.run(show, env={})
        subprocess.run(show, env={"PYTHONPATH": "."}, close_fds=False)
        os.system("PYTHONPATH=. python -c 'import net; print(net.WIDTH)'")
        os.execve(show[0], show, {})
        """,
        NET,
        EDIT_NET,
    ),
    "a shell script that Python starts": Case(
        """
        pause()
        for command in (["bash", "step.sh", "a"], ["./step.sh"], "sh step.sh b | cat"):
            print(subprocess.check_output(command, shell=isinstance(command, str)))
        """,
        {"step.sh": '#!/bin/sh\necho first "$0" "$@"\n'},
        "echo 'echo edited' > step.sh",
        setup="chmod +x step.sh",
    ),
    "a script's own name and line": shell_case(
        'echo "$0 ${BASH_SOURCE[0]} $LINENO $PWD $#"; python main.py "$@"', "jobs/run.sh", "a b"
    ),
    "a script under sh": shell_case('echo "$0"; python3 main.py', "sh", "-e", "jobs/run.sh"),
    "a script inside shell text": shell_case(
        "python main.py", "bash", "-c", "X=1 bash jobs/run.sh"
    ),
    "a script that sets PYTHONPATH and PATH": shell_case(
        'export PATH="$(dirname "$(python -c "import sys; print(sys.executable)")"):$PATH"\n'
        "export PYTHONPATH=$PWD\npython main.py",
        script=f"{SHOW_NET}; print(sys.executable)",
    ),
    "a Python script as a program": Case(
        "",
        {"tool": "#!/usr/bin/env python\nimport sys; print(sys.argv, __file__)"},
        "rm tool",
        "queued",
        ("./tool", "a"),
        "chmod +x tool",
    ),
    "a config of a program that is not Python": Case(
        "", CONFIG, EDIT_CONFIG, "queued", ("cat", "conf/base.yaml")
    ),
    "a program of the job generates code": Case(
        f"subprocess.run(['cp', 'new.txt', 'net.py']); {SHOW_NET}", NET | {"new.txt": "WIDTH = 7"}
    ),
    "a program of the job removes a config": Case(
        "subprocess.run(['rm', '-r', 'conf']); print(os.path.exists('conf/base.yaml'))", CONFIG
    ),
    "Python writes a config through the shell": Case(
        "print(open('conf/base.yaml').read())",
        CONFIG | {"run.sh": "python -c 'print(9)' > conf/base.yaml\npython main.py"},
        command=("bash", "run.sh"),
    ),
    "a worker writes what its parent reads": Case(
        """
        if not os.fork():
            Path("conf/base.yaml").write_text("from the worker")
            os._exit(0)
        os.wait()
        print((HERE / "conf/base.yaml").read_text())
        """,
        CONFIG,
    ),
    "a linked control file": Case(
        "print(open('conf/base.yaml').read()); pause(); print(open('conf/base.yaml').read())",
        CONFIG | {".tpython.toml": "workspace.link = ['conf/base.yaml']"},
        EDIT_CONFIG,
        "seen",
    ),
    "a config that is read again for each trial": Case(
        "print(open('conf/base.yaml').read()); pause(); print(open('conf/base.yaml').read())",
        CONFIG,
        EDIT_CONFIG,
    ),
    "a copy of the config for the record": Case(
        "open('conf/base.yaml'); pause(); shutil.copy('conf/base.yaml', 'a.out'); print(1)",
        CONFIG,
        EDIT_CONFIG,
    ),
    "new data and configs": Case(
        "pause(); print(sorted(os.listdir('conf')), open('conf/new.yaml').read())",
        CONFIG,
        "echo 2 > conf/new.yaml; touch conf/a.npy",
        "seen",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_as_under_python(me, python, name):
    oracle.check(me, CASES[name], python)
