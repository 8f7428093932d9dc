"""The entry point of the `finetune` command."""

import atexit
import gc
import io
import os
import sys
from contextlib import suppress
from typing import NoReturn

from finetune.core.errors import Stopped, UserError, translate_user_errors, unwrap_user_code_errors
from finetune.core.escaping import escape_control_characters
from finetune.core.save_signal import install_save_handler


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, which defaults to `sys.argv[1:]`.

    The exit status is 1 after a `UserError`, and 128 plus the signal number after a signal.
    """
    # The handler is installed before the imports, which take most of the startup time.
    install_save_handler()
    from finetune.cli.parser import parse_arguments
    from finetune.core.launcher import exit_with_launcher, is_under_torchrun

    atexit.register(_skip_final_garbage_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may be ASCII.
    if is_under_torchrun():
        exit_with_launcher()
    try:
        with unwrap_user_code_errors(), translate_user_errors():
            for call in parse_arguments(sys.argv[1:] if arguments is None else arguments):
                call()
    except UserError as error:
        _exit_with_message(f"error: {error}", 1)
    except Stopped as stopped:
        _exit_with_message(str(stopped), 128 + stopped.signal)
    except KeyboardInterrupt:
        _exit_with_message("Interrupted.", 130)


def _exit_with_message(message: str, exit_status: int) -> NoReturn:
    from finetune.core.launcher import print_once

    print_once(escape_control_characters(message))
    if "torch" not in sys.modules:
        sys.exit(exit_status)
    # Normal interpreter shutdown can block on a hung rank, or on a thread that communicates with
    # one, so the process exits without cleanup.
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(exit_status)


def _skip_final_garbage_collection() -> None:
    """Save the 0.5 s that it takes once torch is imported."""
    # Triton would report every object that is not collected as a leak, on standard error.
    if "triton" not in sys.modules:
        gc.freeze()
