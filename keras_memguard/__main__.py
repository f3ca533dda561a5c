"""The command line: `python -m keras_memguard demo`, `check` and `show LOG`."""

import argparse
import sys
from pathlib import Path

from keras_memguard.cli.launcher import launch_demo
from keras_memguard.cli.postmortem import describe
from keras_memguard.cli.verdict import check
from keras_memguard.monitoring import logfile
from keras_memguard.reporting.plot import plot_memory


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m keras_memguard")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="watch model.fit run out of memory, and safe_fit train the same model")
    commands.add_parser("check", help="try recovery, the logger and the speed on this machine's GPU or CPU")
    show = commands.add_parser("show", help="read the log of a MemoryLogger, even after a crash")
    show.add_argument("log", type=Path)
    show.add_argument("--plot", type=Path, metavar="FILE", help="also draw the last run, as PNG, SVG or PDF")
    arguments = parser.parse_args(argv)
    try:
        if arguments.command == "demo":
            return launch_demo()
        if arguments.command == "check":
            return check()
        log = logfile.read(arguments.log)
        print(describe(log))
        if arguments.plot:
            plot_memory(logfile.by_epoch(log.runs[-1])).savefig(arguments.plot, dpi=150)
    except (ImportError, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
