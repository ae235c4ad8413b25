"""Takes the pairs of samples of a trial of `ab`."""

from collections.abc import Sequence

from jaxbench.engine.sampler import Sampler
from jaxbench.protocol import CallTraits
from jaxbench.results.record import Trial
from jaxbench.stats.paired import compute_median_log_ratio
from jaxbench.stats.samples import MIN_ROBUST_SAMPLES
from jaxbench.system import clock

# The longest time for one call of `sample_pairs` in a new trial. A longer time would give longer
# samples, whose pairs are less alike on a busy machine.
MAX_SAMPLING_SECONDS = 0.2
# The initial sampling time of a trial, keyed by whether a call may keep state. Such a call may be
# slow intermittently, which only a longer trial detects.
MIN_SAMPLING_SECONDS = {False: 0.04, True: 0.08}


def sample_pairs(sampler: Sampler, seconds: float, all_traits: Sequence[CallTraits] = ()) -> None:
    """Replace the samples of `sampler` with about `seconds` of new ones, and at least one pair."""
    deadline = clock.read_time() + seconds
    # Stateless variants that share their inputs and have equal peak memory leave the caches warm.
    is_cache_warm = any(reply.shares_inputs for reply in sampler.open_replies.values())
    is_cache_warm &= len({traits.peak_buffer_bytes for traits in all_traits}) == 1
    is_cache_warm &= not any(traits.may_be_stateful for traits in all_traits)
    # A verdict needs several rounds, so one pair per round suffices for slow calls or long periods.
    periods_ns = [
        pattern.period_iterations * pattern.elapsed_ns_per_iteration
        for pattern in sampler.patterns.values()
    ]
    fitting_count = int(MAX_SAMPLING_SECONDS * 1e9 / max([*sampler.call_ns.values(), *periods_ns]))
    sampler.min_sample_count = max(1, min(MIN_ROBUST_SAMPLES, fitting_count))
    sampler.clear_samples()
    sampler.run_trial(seconds / 2, lambda: clock.read_time() >= deadline, is_cache_warm)


def compute_log_ratio(trial: Trial) -> float:
    """Return the log ratio of the sides' wall times in `trial`, or 0 if no pair is positive."""
    pairs = [pair for pair in zip(*trial.samples["real_time"], strict=True) if min(pair) > 0]
    return compute_median_log_ratio(pairs) if pairs else 0
