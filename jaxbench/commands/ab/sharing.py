"""Decides whether the variants of a row may be timed in one process.

Separate processes are used whenever sharing could hide a difference between the variants.
"""

import math
from collections.abc import Sequence

from jaxbench.engine.selection import Task
from jaxbench.protocol import CallTraits
from jaxbench.results.rows import COMPILE_METRICS

# The largest gap between shared and separate log ratios that counts as between-process variance,
# for a shared log ratio of 0. `are_ratios_inconsistent` allows more for larger log ratios.
MAX_LOG_RATIO_GAP = math.log(1.25)


def find_separation_reason(
    task: Task,
    has_same_interpreter: bool,
    all_traits: Sequence[CallTraits],
    busy_flags: Sequence[bool],
) -> str:
    """Return the reason why the variants need separate processes, or "" if they do not.

    The report prints the reason after "The sides ran in separate processes, since". `busy_flags`
    indicates, for each variant, whether its call leaves threads busy-waiting.
    """
    probe_config, (first_traits, *other_traits) = task.launch_configs[0].probe_config, all_traits
    if task.descriptor.capture_key:
        return "each runs a script"
    if not has_same_interpreter:
        return "the interpreters or environments differ"
    if not first_traits.process_settings:
        return "process sharing requires Linux"
    if probe_config.memory or probe_config.metric in COMPILE_METRICS:
        return f"{'memory' if probe_config.memory else 'compile time'} is measured"
    if not all(task.get_metadata(index).is_guarded for index in task.case_names):
        return "this JAX version cannot be monitored"
    for name in sorted(
        name for traits in all_traits for name, value in traits.patches.items() if not value
    ):
        return f"a side has its own code in {name}"
    for traits in other_traits:
        conflicting_settings = [
            key
            for key, value in traits.process_settings.items()
            if first_traits.process_settings.get(key, value) != value
        ]
        for name in conflicting_settings or sorted(
            key for key, _ in first_traits.patches.items() ^ traits.patches.items()
        ):
            return f"the sides differ in {name}"
    if any(traits.leaves_async_work for traits in all_traits):
        return "a side does not wait for its asynchronous work"
    if len({traits.has_page_faults for traits in all_traits}) > 1:
        return "only one side causes page faults in every call"
    if any(busy_flags) and not all(busy_flags):
        return "one side leaves threads spinning"
    return ""


def are_ratios_inconsistent(
    shared_log_ratios: Sequence[float], separate_log_ratios: Sequence[float]
) -> bool:
    """Return whether all `shared_log_ratios` are far above or far below all `separate_log_ratios`.

    A large gap indicates that the variants share state that `PatchTracker` did not detect. The
    threshold allows for between-process variance, and grows with the size of the log ratios.
    """
    gap = max(
        min(shared_log_ratios) - max(separate_log_ratios),
        min(separate_log_ratios) - max(shared_log_ratios),
    )
    return gap > MAX_LOG_RATIO_GAP + min(map(abs, shared_log_ratios)) / 4
