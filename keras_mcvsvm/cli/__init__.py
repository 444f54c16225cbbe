"""The command line. Keras is imported only once the arguments have been parsed."""

import dataclasses
import logging
import os
import sys
from collections.abc import Sequence

from keras_mcvsvm.cli.arguments import build_parser
from keras_mcvsvm.cli.commands import COMMANDS, check_paths, needs_keras
from keras_mcvsvm.cli.startup import configure_output_streams, start_keras
from keras_mcvsvm.formatting import escape_text
from keras_mcvsvm.training.settings import Settings


def main(argv: Sequence[str] | None = None) -> int:
    configure_output_streams()
    parser = build_parser()
    argv = sys.argv[1:] if argv is None else argv
    if not argv:
        parser.exit(2, parser.format_help())
    args = parser.parse_args(argv)
    names = [field.name for field in dataclasses.fields(Settings) if field.name in args]
    try:
        args.settings = Settings(**{name: getattr(args, name) for name in names})
    except ValueError as error:
        parser.error(str(error))

    log, handler = logging.getLogger("keras_mcvsvm"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        check_paths(args)
        if needs_keras(args):
            start_keras(args.debug)
        return COMMANDS[args.command](args) or 0
    except KeyboardInterrupt:
        advice = " Repeat the command to resume from the last checkpoint."
        print(f"\nInterrupted.{advice if 'strategy' in args else ''}", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, RuntimeError, ImportError) as error:
        if args.debug:
            raise
        print("error:", "\n".join(map(escape_text, str(error).splitlines())), file=sys.stderr)
        return 1
    finally:
        log.removeHandler(handler)
        log.propagate = True
