"""Implements `finetune chat`."""

import sys
from contextlib import suppress

from finetune.cli.generate import print_stream, warn_of_unapplied_template
from finetune.core.errors import UserError
from finetune.inference.model import Model
from model.formats.json_file import Json

_USAGE = "/reset clears the conversation; /exit or Ctrl-D exits; Ctrl-C interrupts a response."


def run_chat(model: Model, options: Json) -> None:
    """Respond to each line of standard input until `/exit` or end of file.

    `options` holds keyword arguments of `Model.stream`. A turn whose response is empty,
    interrupted or rejected is not added to the conversation.
    """
    if sys.stdin.isatty():
        with suppress(ImportError):
            # The import enables line editing and history in `input`.
            import readline  # noqa: F401
    print(_USAGE, file=sys.stderr)
    warn_of_unapplied_template(model.prompt_builder)
    history: list[Json] = []
    model = model.for_one_conversation()
    while True:
        try:
            user_input = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if user_input == "/exit":
            return
        if user_input == "/reset":
            history = []
        elif user_input:
            messages = [*history, model.prompt_builder.format_user_message(user_input)]
            try:
                response = print_stream(model.stream(messages, **options))
                if response.strip():
                    history = [*messages, {"role": "assistant", "content": response}]
            except KeyboardInterrupt:
                print()
            except UserError as error:
                if not history:
                    raise
                reason = str(error).rstrip(".")
                print(f"error: {reason}. /reset clears the conversation.", file=sys.stderr)
