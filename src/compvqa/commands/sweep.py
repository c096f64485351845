"""`compvqa sweep`: lists, submits or trains a sweep's runs."""

import sys
from argparse import ArgumentParser, Namespace

from compvqa.commands.shared import add_cluster_flags, add_name_and_overrides, import_lightning, refuse_an_experiment
from compvqa.sources.errors import some_of
from compvqa.sources.progress import notice


def add_arguments(parser: ArgumentParser) -> None:
    add_name_and_overrides(parser)
    parser.add_argument("--dry-run", action="store_true", help="check and list the runs")
    add_cluster_flags(parser)


def run(options: Namespace) -> int:
    refuse_an_experiment(options)
    import_lightning()
    from compvqa.configuration.sweep import load_sweep
    from compvqa.launch.sbatch import write_arrays
    from compvqa.sweeps import as_tuned, is_finished, run_sweep

    sweep = load_sweep(options.name, options.overrides)
    if sweep.settings.rerun and (options.dry_run or options.print_script):
        notice(f"Nothing is set aside yet. Without this flag, rerun trains again: {some_of(sweep.to_rerun(), 20)}.")
    if options.dry_run:
        for each in filter(None, (sweep.tuning, sweep)):
            for place in each.jobs:
                print(each.folder / place)
        if sweep.tuning:
            notice("After the tuning runs, only the best of each grid is trained.")
    elif options.print_script:
        if sweep.tuning and is_finished(sweep.tuning):
            sweep = as_tuned(sweep)
        elif sweep.tuning:
            notice("These are the tuning runs. Once they have finished, this command gives the others.")
            sweep = sweep.tuning
        for script in write_arrays(list(sweep.jobs.values()), sweep.folder):
            print(script.read_text())
    else:
        report, failed = run_sweep(sweep, options.here)
        print(report)
        if failed:
            names = ", ".join(failed)
            print(f"compvqa: {len(failed)} runs failed, and the same command retries: {names}", file=sys.stderr)
            return 1
    return 0
