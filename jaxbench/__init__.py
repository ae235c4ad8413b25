"""jaxbench: measure whether a change to a JAX kernel makes it faster and keeps it correct."""

from jaxbench import startup as startup

# Importing TYPE_CHECKING from `typing` would delay the installation of the CLI's SIGINT handler.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from jaxbench.api.entry import main
    from jaxbench.api.functions import compare as compare
    from jaxbench.api.functions import explain as explain
    from jaxbench.api.functions import measure as measure
    from jaxbench.api.functions import run as run
    from jaxbench.api.functions import tune as tune
    from jaxbench.api.tuned import tuned as tuned
    from jaxbench.define.case import Case, Cycle, Skip
    from jaxbench.define.grid import args_product, args_rows, register
    from jaxbench.errors import CaseError as CaseError
    from jaxbench.errors import UsageError as UsageError

__version__ = "0.5.0"
__all__ = ["Case", "Cycle", "Skip", "args_product", "args_rows", "main", "register"]

_MODULE_BY_NAME = {
    **dict.fromkeys(("Case", "Cycle", "Skip"), "define.case"),
    **dict.fromkeys(("args_product", "args_rows", "register"), "define.grid"),
    **dict.fromkeys(("CaseError", "UsageError"), "errors"),
    **dict.fromkeys(("compare", "explain", "measure", "run", "tune"), "api.functions"),
    "tuned": "api.tuned",
    "main": "api.entry",
}


def __getattr__(name: str) -> object:
    """Import and return the public attribute `name`.

    The import is lazy because a worker's interpreter may lack the packages that the API requires.
    """
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'jaxbench' has no attribute {name!r}")
    return getattr(__import__(f"jaxbench.{_MODULE_BY_NAME[name]}", fromlist=[name]), name)


def load_ipython_extension(shell: object) -> None:
    """Register the `%jaxbench` magic. IPython calls this for `%load_ext jaxbench`."""
    from jaxbench.api.magic import register_magic

    register_magic(shell)


def __dir__() -> list[str]:
    return [*globals(), *_MODULE_BY_NAME]
