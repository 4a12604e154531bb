"""Which GPUs a request may have on this machine. Refuses one that could never be met."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from topology import cpulist, driver, sysfs
from topology.machine import Machine
from topology.protocol import DriverError, Gpu
from tpython.base import text, units
from tpython.base.environment import JOB_ID
from tpython.base.errors import TpythonError, usage
from tpython.gpus import packing, peaks
from tpython.gpus.admission import GpuNeed
from tpython.gpus.claims import LONGEST_GRACE, Booking
from tpython.gpus.machine import BrokenDriverError, load_machine
from tpython.gpus.usage import GpuUsage
from tpython.model import Context, Request

NOTHING = GpuNeed(0, ())


def survey(request: Request, context: Context) -> tuple[Machine, GpuNeed]:
    """This machine, and what the request needs of it."""
    machine = machine_for(request, context)
    return machine, need_of(request, context, machine)


def _inherited(context: Context) -> str | None:
    return driver.current().inherited(context.env)[1]


def wants_no_gpu(request: Request, context: Context) -> bool:
    if request.gpu_words is not None:
        return request.gpu_words == ("none",)
    if request.ngpus is not None:
        return request.ngpus == 0
    return _inherited(context) in ("", "-1") and not request.reservation


def count_for_ranks(request: Request, context: Context) -> int:
    """How many GPUs a job has that wants a rank for each: those asked for, or else inherited."""
    if wants_no_gpu(request, context):
        return 1
    visible = None if request.slurm or request.host else _inherited(context)
    if request.ngpus and not (visible and "SLURM_JOB_ID" in context.env):
        return request.ngpus
    if request.slurm or request.host:
        return 1  # The server counts again, and SLURM refuses named GPUs.
    if (request.gpu_words or request.reservation) and "SLURM_JOB_ID" not in context.env:
        return len(survey(request, context)[1].among) or 1
    if not visible:
        text.say("the job has one GPU, and so one rank. --ngpus N or --gpus all gives it more.")
    return len((visible or "").strip(",").split(","))


def granted_elsewhere(request: Request, context: Context) -> int | None:
    """How many GPUs the caller already has, if they are not ours to hand out."""
    visible = _inherited(context) or ""
    in_slurm = "SLURM_JOB_ID" in context.env
    if wants_no_gpu(request, context) or not (
        in_slurm or (driver.names_slices(visible) and request.gpu_words is None)
    ):
        return None
    if request.gpu_words is not None:
        text.say("inside a SLURM job its own GPUs are kept, so --gpus is passed over.")
    return len(visible.split(",")) if visible else 0


def machine_for(request: Request, context: Context) -> Machine:
    with_gpus = not wants_no_gpu(request, context) and "SLURM_JOB_ID" not in context.env
    try:
        return load_machine(context.settings, context.allowed_cpus, with_gpus)
    except BrokenDriverError:
        if not (request.force and request.gpu_words):
            raise
        return load_machine(context.settings, context.allowed_cpus, False)


def named_gpus(words: Sequence[str], gpus: Sequence[Gpu]) -> tuple[int, ...]:
    """The indices that the words of --gpus stand for, in the order in which they were typed."""
    if len(words) > 1 and {"all", "none"}.intersection(words):
        raise usage("`all` and `none` cannot be mixed with other GPUs.", "Give one or the other.")
    found: list[int] = []
    for entry in filter(None, ",".join(words).split(",")):
        if entry == "all":
            found += [gpu.index for gpu in gpus if not (gpu.problem or gpu.small)]
        elif entry.startswith("GPU-"):
            matches = [gpu.index for gpu in gpus if gpu.uuid.lower().startswith(entry.lower())]
            if len(matches) != 1:
                raise usage(
                    f"{entry} names {len(matches)} of this machine's GPUs.",
                    "Give more of the UUID, or an index.",
                )
            found += matches
        else:
            first, _, last = entry.partition("-")
            if int(first) > int(last or first):
                raise usage(f"the range {entry} runs backwards.", "List those GPUs one by one.")
            found += range(int(first), int(last or first) + 1)
    for index, times in Counter(found).items():
        if times > 1:
            raise usage(f"GPU {index} is named twice.", "Name each GPU once.")
        if gpus and index >= len(gpus):
            have = text.name_gpus(range(len(gpus)))
            raise usage(
                f"there is no GPU {index}; this machine has {have}.",
                "Numbers are indices. For a count, use --ngpus.",
            )
    return tuple(found)


def need_of(request: Request, context: Context, machine: Machine) -> GpuNeed:
    """Which GPUs would do. On a machine without any, named ones are passed through unchecked."""
    _check_cpus(request, machine)
    if wants_no_gpu(request, context) or "SLURM_JOB_ID" in context.env:
        return NOTHING
    words, gpus = request.gpu_words, machine.gpus
    if words is None and driver.names_slices(_inherited(context)):
        return NOTHING
    if not gpus:
        return _without_gpus(request)
    booking = Booking(
        0 if request.gpu_mem == "auto" else int(request.gpu_mem or 0), request.per_gpu
    )
    usable = context.settings.usable_gpu_mem
    foreground = not (request.queue or request.wait)
    base = GpuNeed(0, (), booking=booking, usable=usable, force=request.force, cpus=request.cpus)
    reserved = _reserved(request)
    base = base._replace(
        reservation=int(request.reservation or 0),
        lasts=request.kill_after and (request.kill_after + request.grace) * (request.retries + 1),
        preemptible=request.preemptible,
        grace=min(request.grace, LONGEST_GRACE) if request.preemptible else 0,
        nested=JOB_ID in context.env,
    )
    if words is not None:
        among = reserved if reserved and words == ("all",) else named_gpus(words, gpus)
        if outside := sorted(set(among).difference(reserved or among)):
            raise usage(
                f"reservation {request.reservation} does not have {text.name_gpus(outside)}.",
                f"It has {text.name_gpus(reserved)}.",
            )
        for index in among:
            if fault := _fault(gpus[index], request, base):
                raise TpythonError(f"GPU {index} {fault}.", "Name another, or leave out --gpus.")
        try:
            driver.current().environment(among, context.env)
        except DriverError as error:
            raise usage(f"{error}.", "Unset it, or name another GPU.") from None
        # With a size, joining would pass over the very check that was asked for.
        joins = foreground and not (request.gpu_mem or request.per_gpu)
        need = base._replace(count=len(among), among=among, named=True, joins_own=joins)
    else:
        need = _any_of(request, context, gpus, base._replace(count=request.ngpus or request.ranks))
        within = need.nested and _inherited(context) and not reserved
        if foreground and within and len(need.among) == need.count:
            need = need._replace(named=True, joins_own=True)  # A job's own GPUs, from within.
    check_ranks(request, need.count)
    sizes = sorted((len(sysfs.cpus_of(machine.shares[i])) for i in need.among), reverse=True)
    if request.cpus > (most := sum(sizes[: need.count])):
        raise usage(
            f"--cpus asks for {request.cpus}, and the share of "
            f"{text.count(need.count, 'GPU')} has {most} at most.",
            "Ask for fewer, or name CPUs with --cpu_range. `tpython topology` shows the shares.",
        )
    return need


def _reserved(request: Request) -> tuple[int, ...]:
    """The GPUs of its reservation. After that has ended, the job takes its turn for them."""
    if not request.reservation:
        return ()
    from tpython.jobs import records

    try:
        return records.read(int(request.reservation)).gpus
    except FileNotFoundError:
        raise TpythonError(f"the record of reservation {request.reservation} is gone.") from None


def _any_of(request: Request, context: Context, gpus: Sequence[Gpu], need: GpuNeed) -> GpuNeed:
    order, limits = context.settings.gpu_order, []
    among = [index for index in order or range(len(gpus)) if index < len(gpus)]
    if order:
        limits.append("gpu_order")
    variable, visible = driver.current().inherited(context.env)
    if reserved := _reserved(request):
        among, limits = list(reserved), [f"reservation {request.reservation}"]
    elif visible:
        setting = f"{variable}={context.env[variable]}"
        try:
            inherited = named_gpus([visible.replace(" ", "")], gpus)
        except (TpythonError, ValueError):
            raise usage(
                f"{setting} does not name this machine's GPUs, each once.",
                "Correct it, unset it, or give --gpus.",
            ) from None
        among = [index for index in inherited if index in among]
        limits.append(setting)
    faults = {index: _fault(gpus[index], request, need) for index in among}
    of_type = [gpus[i] for i in among if request.gpu_type.lower() in gpus[i].name.lower()]
    if not order and not all(gpu.small for gpu in of_type):
        too_small = "is far smaller than the others, so it is used only when it is named"
        faults |= {gpu.index: too_small for gpu in of_type if gpu.small}
    among = [index for index in among if not faults[index]]
    most = max(Counter(gpus[index].name for index in among).values(), default=0)
    if most < need.count and not (request.force and len(among) >= need.count):
        why = [f"{limit} limits the choice" for limit in limits]
        why += [f"GPU {index} {fault}" for index, fault in faults.items() if fault][:1]
        alike = " of one model" if len(among) > most else ""
        raise TpythonError(
            f"the job needs {text.count(need.count, 'GPU')}{alike}, "
            f"and can only ever have {most} here" + (f" ({'; '.join(why)})." if why else "."),
            "Ask for less, or name GPUs with --gpus. `tpython topology` shows them.",
        )
    return need._replace(among=tuple(among), in_order=bool(limits))


def _fault(gpu: Gpu, request: Request, need: GpuNeed) -> str:
    if gpu.problem:
        return gpu.problem
    if request.gpu_type.lower() not in gpu.name.lower():
        return f"is a {gpu.name}, which is no {request.gpu_type}"
    # A job that declares the whole GPU still runs, alone.
    size = packing.capacity(GpuUsage(gpu._replace(reserved_mib=0)), need.usable)
    if size and need.booking.memory > size:
        asked = units.show_size(need.booking.memory)
        return f"has {units.show_size(size)} to give, less than {asked}"
    return ""


def _without_gpus(request: Request) -> GpuNeed:
    words = request.gpu_words
    if words is None and not request.ngpus and not request.gpu_type:
        return NOTHING
    flag = "--gpus" if words else "--ngpus" if request.ngpus else "--gpu_type"
    if not (request.force or request.prints_only):
        raise TpythonError(
            f"GPUs are asked for, but {driver.why_no_gpus() or 'this machine has none'}.",
            f"Leave out {flag} to run without, or add --force to run as if they were there.",
        )
    among = named_gpus(words, ()) if words else tuple(range(request.ngpus or request.ranks))
    check_ranks(request, len(among))
    return GpuNeed(0, among, named=True)


def check_ranks(request: Request, count: int) -> None:
    if request.ddp and count % request.ddp:
        raise usage(
            f"{text.count(request.ddp, 'rank')} cannot share {text.count(count, 'GPU')} evenly.",
            f"Give a multiple of {request.ddp} GPUs, or use tpython_ddp{count}.",
        )


def _check_cpus(request: Request, machine: Machine) -> None:
    allowed = sysfs.cpus_of(machine.cores)
    if request.cpus > len(allowed):
        cause = f"--cpus asks for {request.cpus}, and only {len(allowed)} can be used here."
        raise usage(cause, "Ask for fewer.")
    named = "" if request.cpu_range in ("parse_gpus", "none") else request.cpu_range
    if missing := cpulist.parse(named) - machine.allowed:
        raise usage(
            f"--cpu_range names CPUs {cpulist.render(missing)}, which cannot be used here.",
            f"Choose among {cpulist.render(machine.allowed)}.",
        )


def note_on_machine(request: Request, context: Context, machine: Machine, wanted: GpuNeed) -> str:
    if machine.gpus or wants_no_gpu(request, context) or "SLURM_JOB_ID" in context.env:
        return ""
    unseen = driver.why_no_gpus()
    if wanted.among:
        why = unseen or "this machine has no GPU"
        return f"{why}, so {text.name_gpus(wanted.among)} cannot be checked."
    if unseen:
        return f"{unseen}. None is reserved, and the job sees those that plain python would."
    return "this machine has no GPU, so the job runs on the CPU."


def peak_key(request: Request, context: Context, sweep: str) -> peaks.Key | None:
    if request.gpu_mem != "auto":
        return None
    family = (context.cwd, request.target or sweep, str(request.ddp))
    return peaks.key_of(family, request.args)


def with_measurement(need: GpuNeed, key: peaks.Key | None) -> GpuNeed:
    if not key:
        return need
    return need._replace(booking=peaks.booking(key)._replace(per_gpu=need.booking.per_gpu))
