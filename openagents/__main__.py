"""`python -m openagents`."""

from openagents.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
