"""Trains a grid of algorithms, datasets and settings. Running it again skips what is finished and resumes the rest."""

import statistics
import sys
from typing import Any

from absl import flags

import offrl
from offrl.commands import runs, settings, shared
from offrl.devices import use_cpu_cores

REPEATED = ("setup", "teardown", "srun_args")  # submitit takes a list of each


def define(options: flags.FlagValues) -> None:
    own: dict[str, Any] = {"flag_values": options}
    flags.DEFINE_list("algos", None, "Names from `offrl algos`, or .py files.", **own)
    flags.DEFINE_list("datasets", None, "Files, folders or ids; --env lists one id, or one for each.", **own)
    shared.define_loading(options)
    flags.DEFINE_multi_string("sweep", [], "NAME=V1,V2 for the algorithms that have it; repeat for a grid.", **own)
    runs.define(options)
    runs.define_members(options)
    flags.DEFINE_multi_string("slurm", [], "NAME=V for submitit, such as partition=gpu or time=600.", **own)


def run(options: flags.FlagValues, rest: list[str]) -> list[dict[str, Any]]:
    shared.require(options, "algos", "datasets", "workdir")
    grid = settings.grid(options.sweep)
    use_cpu_cores(options.seeds)
    arguments = runs.arguments(options, "seeds", "seed", "preset")
    envs = arguments.pop("env") and [shared.environment(options, env) for env in _ids(options.env)]
    executor = _slurm(options) if options.slurm else None
    loading = shared.loading(options)
    return offrl.sweep(
        options.algos, options.datasets, grid=grid, envs=envs, loading=loading, executor=executor, **arguments
    )


def _ids(listed: str) -> list[str]:
    """Splits at the commas that are not inside an id's arguments."""
    ids: list[str] = []
    for piece in listed.split(","):
        inside = ids and ids[-1].count("{") > ids[-1].count("}")
        ids.append(f"{ids.pop()},{piece}" if inside else piece)
    return ids


def _slurm(options: flags.FlagValues) -> Any:
    from offrl.data import stores
    from offrl.data.outputs import cache_folder
    from offrl.runtime.storage.holding import checked

    try:
        import submitit
    except ImportError:
        raise offrl.OffrlError("--slurm needs submitit; install the extra slurm.") from None
    parameters: dict[str, Any] = {}
    for name, text in map(settings.pair, options.slurm):
        if name in REPEATED:
            parameters.setdefault(name, []).append(text)
        elif name == "additional_parameters":
            parameters.setdefault(name, {}).update([settings.pair(text)])
        else:
            parameters[name] = int(text) if text.isdigit() else {"true": True, "false": False}.get(text.lower(), text)
    if not isinstance(parameters.get("time", 0), int):
        raise offrl.OffrlError("--slurm=time takes whole minutes, such as 600.")
    # The jobs' own files must be on a disk that the nodes share, as a home folder is.
    folder = cache_folder() if stores.is_url(options.workdir) else checked(options.workdir)
    try:
        executor = submitit.SlurmExecutor(folder / "slurm", max_num_timeout=sys.maxsize)
        executor.update_parameters(**parameters)
    except (RuntimeError, TypeError, ValueError) as error:
        raise offrl.OffrlError(f"Cannot submit to Slurm: {str(error).partition('\n')[0]}") from None
    return executor


def describe(cells: list[dict[str, Any]]) -> str:
    rows = [
        (cell["workdir"], cell["status"], f"{statistics.mean(cell['returns']):.1f}" if cell["returns"] else "")
        for cell in cells
    ]
    return shared.table([("cell", "status", "return"), *rows])


def failure(cells: list[dict[str, Any]]) -> Exception | None:
    failed = [f"{cell['workdir']}: {cell['error']}" for cell in cells if cell["error"]]
    return offrl.OffrlError(f"{len(failed)} of {len(cells)} cells failed.", "\n".join(failed)) if failed else None
