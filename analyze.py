"""Run `python analyze.py --help`."""

from toylab.cli.analyze import main

if __name__ == "__main__":
    main()
