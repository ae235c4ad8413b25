"""Register the cases that the Python API exported. Workers run this module as the bench file.

Its command-line argument is the path of the pickle that `export_cases` wrote.
"""

import pickle
import sys
from pathlib import Path
from typing import Any

import jax

import jaxbench as jb
from jaxbench.api.module_sync import sync_modules
from jaxbench.api.pickling import deserialize_value
from jaxbench.api.stale_traces import require_same_trace
from jaxbench.define.grid import FAMILIES

payload = pickle.loads(Path(sys.argv[1]).read_bytes())
sys.path[:] = payload["path"]
for setting, value in payload["settings"].items():
    if jax.config.values.get(setting, value) != value:
        jax.config.update(setting, value)


def deserialize_and_sync(pickled_data: bytes) -> Any:
    """Unpickle and return a value, after synchronizing the user's modules with the caller's."""
    value = deserialize_value(pickled_data)
    sync_modules(deserialize_value(payload["modules"]), pickled_data)
    return value


def load_case(impl: str = "only") -> jb.Case:
    case = deserialize_and_sync(payload["cases"][impl])
    # Only the first process verifies the trace, because a later one may hold both sides' programs.
    marker_file = Path(f"{sys.argv[1]}.{impl}.verified")
    if payload["traces"][impl] and not marker_file.exists():
        require_same_trace(case, payload["traces"][impl])
        marker_file.touch()
    return case


if len(payload["cases"]) > 1:
    jb.args_product(impl=list(payload["cases"]))(load_case)
if payload["cases"]:
    jb.register(load_case, name=payload["name"])
else:
    FAMILIES[:] = deserialize_and_sync(payload["families"])
