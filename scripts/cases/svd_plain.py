"""Times the 64-case SVD grid in plain google_benchmark, using real time and on-device inputs."""

import google_benchmark
import jax
import jax.numpy as jnp
import numpy as np

SIZES = [1, 2, 5, 10, 100, 500, 800, 1000]
jitted_svd = jax.jit(jnp.linalg.svd)


@google_benchmark.register
@google_benchmark.option.arg_names(["m", "n"])
@google_benchmark.option.args_product([SIZES, SIZES])
@google_benchmark.option.use_real_time()
def svd(state: google_benchmark.State) -> None:
    shape = state.range(0), state.range(1)
    a = jax.device_put(np.random.default_rng(0).standard_normal(shape, np.float32))
    jax.block_until_ready(jitted_svd(a))
    while state:
        jax.block_until_ready(jitted_svd(a))


if __name__ == "__main__":
    google_benchmark.main()
