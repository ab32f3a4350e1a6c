"""The command `attnmux`. Results go to standard output; progress and errors go to standard error."""

import argparse
import json
import sys
from collections.abc import Sequence

from attnmux import AttnmuxError, __version__
from attnmux.cli import check, info, warmup


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 0 for success, 1 if a check or a compilation failed, and 2 if the command could not run."""
    parser = argparse.ArgumentParser(prog="attnmux", description="The attention layer of an LLM inference engine.")
    parser.add_argument("--version", action="version", version=f"attnmux {__version__}")
    subparsers = parser.add_subparsers(required=True, dest="name")
    for name, command in {"info": info, "check": check, "warmup": warmup}.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        subparser.set_defaults(command=command)
    args = parser.parse_args(argv)
    try:
        report = args.command.run(args)
    except AttnmuxError as error:
        if args.json:
            print(json.dumps({"ok": False, "error": str(error)}))
        print(f"attnmux {args.name}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    print(json.dumps(report, indent=2) if args.json else args.command.render(report))
    return 0 if report["ok"] else 1
