"""The command `attnmux`. Results go to standard output; progress and errors go to standard error.

Each subcommand is a module whose docstring is its help. It has `add_arguments(parser)`, `run(args)`, which returns the
report that `--json` prints, and `render(report)`, which words that report for a person.
"""

import argparse
import json
import sys
from collections.abc import Sequence

from attnmux import AttnmuxError, __version__
from attnmux.cli import check, info, warmup

_COMMANDS = {"info": info, "check": check, "warmup": warmup}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command.

    Args:
        argv: The arguments, by default those of the process.

    Returns:
        The exit status: 0 for success, 1 if a check or a compilation failed, 2 if the command could not run, and 130
        after Ctrl-C.
    """
    args = _parser().parse_args(argv)
    command = _COMMANDS[args.name]
    try:
        report = command.run(args)
    except AttnmuxError as error:
        if args.json:
            print(json.dumps({"ok": False, "error": str(error)}))
        print(f"attnmux {args.name}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print(command.render(report))
    return 0 if report["ok"] else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="attnmux", description="The attention layer of an LLM inference engine.")
    parser.add_argument("--version", action="version", version=f"attnmux {__version__}")
    subparsers = parser.add_subparsers(required=True, dest="name")
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser
