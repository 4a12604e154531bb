"""Tell code, configuration and data apart by their names."""

from __future__ import annotations

from tpython.base import secrets

# Compiled extensions count as code: rebuilding one must not reach a running job.
CODE = frozenset(("py pyi pyx pxd so sh bash zsh c cc cpp cxx h hpp cu cuh lua jl r").split())
COMPILED = frozenset(("c cc cpp cxx h hh hpp inl cu cuh pyx pxd f f90 rs").split())
CONFIG = frozenset(("yaml yml toml ini cfg conf gin json jsonnet libsonnet").split())
DATA = frozenset(
    (
        "pt pth ckpt safetensors bin onnx npy npz h5 hdf5 pkl pickle parquet arrow feather "
        "tfrecord mdb db sqlite sqlite3 csv tsv jsonl log png jpg jpeg gif bmp tif tiff webp wav "
        "mp3 flac mp4 avi zip tar gz tgz bz2 xz zst"
    ).split()
)
# Configs beside one of these were written by a run, and are no input.
CHECKPOINT = frozenset(("pt", "pth", "ckpt", "safetensors"))
# What the folders that collect runs are usually called.
RUN_FOLDERS = frozenset(
    "log logs out output outputs runs results checkpoints ckpt ckpts saved work_dirs".split()
)
# Folders that tools fill with copies of code and configuration.
TOOL_FOLDERS = frozenset(
    (
        "wandb mlruns lightning_logs multirun node_modules site-packages .git .hg .svn .hydra "
        ".venv .tox .nox .cache .ssh .aws .ipynb_checkpoints .mypy_cache .ruff_cache "
        ".pytest_cache"
    ).split()
)
ENVIRONMENT_MARKS = frozenset(("pyvenv.cfg", "conda-meta"))


def suffix(name: str) -> str:
    """The ending in lower case. That of `libm.so.6` is `so`."""
    _, dot, ending = name.rpartition(".")
    if ending.isdigit() and ".so." in name:
        return "so"
    return ending.lower() if dot else ""


def stays_on_its_machine(path: str) -> bool:
    """Whether it is a built library, or source with a name such as secrets.py."""
    name = path.rpartition("/")[2]
    return suffix(name) == "so" or secrets.is_key_file(name.rpartition(".")[0])


def is_placeholder(name: str) -> bool:
    """Such a file is often all that git tracks of a folder for data or outputs."""
    return name in (".gitkeep", ".keep", ".gitignore") or name.lower().startswith("readme.")


def is_among_runs(path: str) -> bool:
    """Whether a config file at this path under the root was more likely written than read."""
    *folders, name = path.lower().split("/")
    for depth, folder in enumerate(folders, 1):
        if "conf" in folder or "cfg" in folder:
            return False
        if folder in RUN_FOLDERS:
            return depth < len(folders) or suffix(name) == "json"
    return False
