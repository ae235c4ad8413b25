"""Records the JAX contexts, such as `with jax.set_mesh(...)`, in which a `Case` is created."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Scope:
    """JAX's settings that are local to a thread."""

    config: dict[str, Any] = field(default_factory=dict)
    mesh: Any = None  # of `jax.set_mesh`
    legacy_mesh: Any = None  # of `with mesh:`


def capture_scope() -> Scope:
    """Return the current scope, without importing JAX or starting a backend."""
    if not (jax := sys.modules.get("jax")):
        return Scope()
    with ThreadPoolExecutor(1, "jaxbench") as pool:  # a new thread sees only the global values
        global_values = pool.submit(lambda: dict(jax.config.values)).result()
    config = {
        name: value
        for name, value in jax.config.values.items()
        if value is not global_values[name] and value != global_values[name]
    }
    return Scope(config, *get_meshes())


def get_meshes() -> tuple[Any, Any]:
    """Return the mesh of `jax.set_mesh` and that of `with mesh:`, each None if unset."""
    get_mesh = getattr(sys.modules.get("jax.sharding"), "get_mesh", lambda: None)
    resources = getattr(sys.modules.get("jax._src.mesh"), "thread_resources", None)
    meshes = get_mesh(), resources and resources.env.physical_mesh
    mesh, legacy_mesh = (mesh if mesh and not mesh.empty else None for mesh in meshes)
    return mesh, legacy_mesh
