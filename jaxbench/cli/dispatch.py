"""Dispatch a command line to its subcommand."""

import importlib
import sys

from jaxbench import __version__
from jaxbench.cli.parser import Parser
from jaxbench.errors import UsageError, suggest_choice
from jaxbench.output import write_output, write_stdout

# Maps each command to its description. The command is implemented by a function of the same name,
# which takes `(parser, argv)`, in its package's `cli` module. That module is imported on demand.
COMMANDS = {
    "run": "time the cases of bench files or bundled suites",
    "compare": "before/after report from saved or pasted results",
    "rank": "alternative implementations, fastest first",
    "ab": "time two versions interleaved, for reliable verdicts",
    "explain": "break down a case's time and memory usage",
    "bisect": "find the commit or release that made a case slower, wrong or crash",
    "tune": "find the best values of some axes, such as block sizes",
    "track": "add commits to a history of paired ratios",
    "history": "step changes and drift in a tracked history or in saved runs",
    "merge": "merge the results of --shard",
}


def dispatch_command(argv: list[str]) -> int:
    """Run the subcommand that `argv` names, and return its exit status."""
    if not argv or argv[0] in ("-h", "--help"):
        command_list = "".join(
            f"  {name:9}{description}\n" for name, description in COMMANDS.items()
        )
        usage = f"usage: jaxbench COMMAND ...\n\n{command_list}\nEach command has its own --help."
        write_output(sys.stdout if argv else sys.stderr, f"{usage}\n")
        return 0 if argv else 2
    if argv[0] == "--version":
        write_stdout(f"jaxbench {__version__}\n")
        return 0
    if argv[0] not in COMMANDS:
        raise UsageError(f"unknown command {argv[0]!r}.{suggest_choice(argv[0], COMMANDS)}")
    module = importlib.import_module(f"jaxbench.commands.{argv[0]}.cli")
    return getattr(module, argv[0])(Parser(argv[0], COMMANDS[argv[0]]), argv[1:])
