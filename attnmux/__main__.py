"""Makes `python -m attnmux` run the `attnmux` command."""

from attnmux.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
