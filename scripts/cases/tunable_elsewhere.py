"""Time the settings of tunable.py without jaxbench, and print the result as JSON.

tunable_elsewhere.py KERNEL SAMPLES          tune-jax's winner, with SAMPLES profiled samples
tunable_elsewhere.py KERNEL ROUNDS SETTINGS  each setting's median time in a hand-written loop
"""

import json
import random
import statistics
import sys
import time
from functools import partial

import jax
from tunable import KERNELS


def run_tune_jax(kernel_name: str, sample_count: int) -> dict[str, int]:
    """Tune `kernel_name` with tune-jax, and return the setting that it selects."""
    import tune_jax

    # If `sample_count` is 0, tune-jax times the calls from Python instead of with the profiler.
    tune_jax.CONFIG.profiling_samples = sample_count
    tuned_fn = tune_jax.tune(KERNELS[kernel_name].kernel, hyperparams=KERNELS[kernel_name].space)
    tuned_fn(*jax.device_put(KERNELS[kernel_name].make_inputs())).block_until_ready()
    return tuned_fn.optimal_hyperparams


def time_settings(
    kernel_name: str, round_count: int, settings: list[dict[str, int]]
) -> list[float]:
    """Return the median time of each of `settings` in nanoseconds, over interleaved rounds."""
    inputs = jax.device_put(KERNELS[kernel_name].make_inputs())
    functions = [jax.jit(partial(KERNELS[kernel_name].kernel, **setting)) for setting in settings]
    times: list[list[int]] = [[] for _ in functions]
    for function in random.sample(functions, len(functions)):
        function(*inputs).block_until_ready()
    for _ in range(round_count):
        for index in random.sample(range(len(functions)), len(functions)):
            functions[index](*inputs).block_until_ready()  # Warm the CPU caches.
            start = time.perf_counter_ns()
            functions[index](*inputs).block_until_ready()
            times[index].append(time.perf_counter_ns() - start)
    return [statistics.median(setting_times) for setting_times in times]


if __name__ == "__main__":
    kernel_name, count_arg, *settings_args = sys.argv[1:]
    result = (
        time_settings(kernel_name, int(count_arg), json.loads(*settings_args))
        if settings_args
        else run_tune_jax(kernel_name, int(count_arg))
    )
    print(json.dumps({"result": result}))
