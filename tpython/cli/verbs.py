"""The list of verbs. Each has a file of its name in this folder."""

# Each verb's usage, and what it does.
VERBS = {
    "status": ("[--watch] [--host all]", "every GPU, who holds it, who waits and why"),
    "topology": ("[--json]", "sockets, nodes, GPUs, links and each GPU's cores"),
    "exec": ("[flags] -- PROGRAM ...", "run any program instead of Python"),
    "sweep": ("FILE|SCRIPT [flags]", "queue a grid of runs, or a list of commands"),
    "reserve": ("--ngpus N --for T", "hold GPUs for a notebook"),
    "shell": ("--slurm [flags]", "an interactive shell in an allocation"),
    "jobs": ("[ID...] [--all] [--failed]", "your jobs, and the state of each"),
    "show": ("ID [--json]", "a job in full, or why a sweep's points failed"),
    "logs": ("ID [-f] [-n N] [--failed]", "a job's output"),
    "results": ("SWEEP [--metric NAME]", "each point's values, and its metrics"),
    "diff": ("ID [ID]", "a job's code against today's, or two runs"),
    "attach": ("ID", "join a running job's terminal again"),
    "update": ("ID... [flags]", "change waiting work, or a reservation's end"),
    "wait": ("ID... | --all", "wait for jobs, and exit as they did"),
    "kill": ("ID... [--grace T] [--force]", "stop jobs"),
    "hold": ("ID...", "keep queued jobs from starting"),
    "release": ("ID...", "let held jobs start"),
    "rerun": ("ID [flags] [-- ARGS]", "the same code, environment and arguments again"),
    "clean": ("[--older_than T]", "recover stranded outputs, and prune"),
    "doctor": ("[--probe] [--host all]", "check this machine, or the lab's"),
}
