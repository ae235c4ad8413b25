"""Times the loops that belong to a probe instead of a case: a backward pass, or a ceiling."""

import math
from functools import partial

from jaxbench.protocol import Open
from jaxbench.stats.samples import DEFAULT_TRIAL_SECONDS, SAMPLE_NS
from jaxbench.worker.loop import Loop
from jaxbench.worker.timer import Timer
from jaxbench.worker.warm_up import warm_up_loop


def sample_probe_loop(
    loop: Loop, timer: Timer, seconds: float = DEFAULT_TRIAL_SECONDS, min_count: int = 1
) -> list[float]:
    """Warm up `loop`, and return at least `min_count` samples that take about `seconds`."""
    timer.run_iterations = partial(loop.run_iterations, timer)
    warm_up_loop(timer, Open())
    call_ns = timer.elapsed_ns_per_iteration
    sample_count = max(min_count, math.ceil(seconds * 1e9 / max(SAMPLE_NS, call_ns)))
    return [timer.take_sample(math.ceil(SAMPLE_NS / call_ns)) for _ in range(sample_count)]
