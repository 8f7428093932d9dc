"""Exceptions that the command line reports as one message, without a traceback."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from finetune.core.escaping import escape_control_characters


class UserError(Exception):
    """An error that the user can fix, such as an invalid config, bad data or a full disk."""

    def __str__(self) -> str:
        # A message may quote users' data and file names.
        return escape_control_characters(super().__str__())


class Stopped(Exception):
    """A signal ended the run early. The attribute `signal` is its number."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


class UserCodeError(Exception):
    """Carries `original`, from a user's function, past the handlers that translate exceptions."""

    def __init__(self, original: BaseException) -> None:
        super().__init__(repr(original))
        self.original = original


def require_package(package: str, feature: str) -> None:
    """Raise UserError if `package`, an optional dependency of `feature`, is not installed."""
    if importlib.util.find_spec(package) is None:
        raise UserError(f"{feature} needs a package that is not installed: pip install {package}")


@contextmanager
def translate_user_errors() -> Iterator[None]:
    """Re-raise ModelError (an invalid model directory) and OSError as UserError."""
    _reject_shadowed_model_package()
    from model.errors import ModelError

    try:
        yield
    except ModelError as error:
        raise UserError(str(error)) from None
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        raise UserError(f"{prefix}{error.strerror or error}") from error


@contextmanager
def unwrap_user_code_errors() -> Iterator[None]:
    """Replace a UserCodeError with the user's own exception. Use it as the outermost context."""
    try:
        yield
    except UserCodeError as error:
        original = error.original
        original_context = original.__context__
        try:
            raise original
        finally:
            original.__context__ = original_context  # `raise` sets it to the wrapper.


def _reject_shadowed_model_package() -> None:
    """Raise UserError if `import model` would find another module, such as a user's model.py."""
    spec = importlib.util.find_spec("model")
    installation_root = Path(sys.modules["finetune"].__path__[0]).parent
    if spec and spec.origin and Path(spec.origin).parents[1] != installation_root:
        raise UserError(
            f"{spec.origin} hides the package `model` that finetune needs. "
            "Rename it, or use the `finetune` command."
        )
