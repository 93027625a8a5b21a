"""Run `python train.py --help`."""

from toylab.cli.train import main

if __name__ == "__main__":
    main()
