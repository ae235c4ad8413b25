"""Implement `jb.main()`, the last line of a bench file."""

import sys
from pathlib import Path

from jaxbench import startup
from jaxbench.define import hook


def main() -> None:
    """Run the bench file's cases with the command-line flags, and exit.

    In a notebook or a REPL, time the registered cases, print the table, and return.
    """
    if hook.on_main is not None:
        hook.on_main()
    script_globals = vars(sys.modules["__main__"])
    has_script = Path(startup.directory, script_globals.get("__file__") or "").is_file()
    if not has_script or ("IPython" in sys.modules and sys.modules["IPython"].get_ipython()):
        from jaxbench.api.notebook import run_registered_cases

        return (
            run_registered_cases(sys.argv[1:], script_globals)
            if has_script
            else run_registered_cases([], None)
        )
    from jaxbench.api.relaunch import relaunch_script

    relaunch_script(script_globals)
