"""The command line: `python -m keras_memguard demo`, `check`, `show LOG` and `run SCRIPT`."""

import argparse
import sys
from pathlib import Path

from keras_memguard.cli.launcher import launch_demo
from keras_memguard.cli.runner import run
from keras_memguard.cli.verdict import check
from keras_memguard.core.options import ON_OOM, check_options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m keras_memguard")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="watch model.fit run out of memory, and safe_fit train the same model")
    commands.add_parser("check", help="try recovery, the logger and the speed on this machine's GPU or CPU")
    show = commands.add_parser("show", help="read the log of a MemoryLogger, even after a crash")
    show.add_argument("log", type=Path)
    show.add_argument("--plot", type=Path, metavar="FILE", help="also draw the last run, as PNG, SVG or PDF")
    program = commands.add_parser("run", help="run a Python program with every Keras call guarded")
    program.add_argument("--on-oom", default="halve", help=f"one of {', '.join(ON_OOM)}")
    program.add_argument("--lr-scaling", default="auto", help="one of auto, linear, sqrt, none")
    program.add_argument("--min-batch-size", type=int)
    program.add_argument("--memory-limit", metavar="SIZE", help="such as 6GB")
    program.add_argument("program", nargs=argparse.PARSER, metavar="SCRIPT", help="and its own arguments")
    return parser


def _show(path: Path, plot: Path | None) -> None:
    # NumPy reads its settings as it loads, so `run` must leave that to the program.
    from keras_memguard.cli.postmortem import describe
    from keras_memguard.monitoring import logfile
    from keras_memguard.reporting.plot import plot_memory

    log = logfile.read(path)
    print(describe(log))
    if plot:
        plot_memory(logfile.by_epoch(log.runs[-1])).savefig(plot, dpi=150)


def main(argv: list[str] | None = None) -> int:
    given = vars(_parser().parse_args(argv))
    try:
        match given.pop("command"):
            case "demo":
                return launch_demo()
            case "check":
                return check()
            case "show":
                _show(given["log"], given["plot"])
                return 0
        script, *arguments = given.pop("program")
        check_options(**given)
        Path(script).stat()
    except (ImportError, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    run(script, arguments, given)
    return 0


if __name__ == "__main__":
    sys.exit(main())
