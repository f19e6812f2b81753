"""The ``graphlife`` command, with one module for each subcommand."""

from graphlife.cli.command import main

__all__ = ["main"]
