"""Arguments, printed results and exit status for both commands."""

import gc
import io
import os
import sys
from typing import NoReturn

import click

from milter_nb.cli import terminal
from milter_nb.errors import OUT_OF_MEMORY, MilterNbError, OptionError, is_out_of_memory
lazy from milter_nb.cli.commands import milter_nb
lazy from milter_nb.cli.train import milter_nb_train
lazy from milter_nb.processes import limit_malloc_arenas


def main() -> None:
    _run_command(milter_nb)


def train_main() -> None:
    limit_malloc_arenas()
    _run_command(milter_nb_train)


def _run_command(command: click.Command) -> None:
    # NumPy's BLAS, which we never call, would start a spinning thread for every core.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Imports make many objects and no garbage.
    gc.set_threshold(200_000)
    try:
        try:
            terminal.run_command(command)
        finally:
            sys.stdout.flush()
    except Exception as error:
        _exit_with_error(error)
    finally:
        gc.freeze()  # Otherwise the final collection would traverse all of Numba's objects.


def _exit_with_error(error: Exception) -> NoReturn:
    if is_out_of_memory(error):
        terminal.print_warning(f"Error: {OUT_OF_MEMORY}")
        os._exit(1)
    if isinstance(error, MilterNbError):
        terminal.print_warning(f"Error: {error}")
        sys.exit(2 if isinstance(error, OptionError) else 1)
    if not isinstance(error, OSError):
        raise error
    # All other I/O errors are wrapped in MilterNbError, so this one came from standard output.
    if not isinstance(error, BrokenPipeError):
        terminal.print_warning(f"Error: {error}. Check where the output goes.")
    os._exit(1)
