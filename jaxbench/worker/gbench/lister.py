"""Lists the instances of google_benchmark families without timing them, when run as a script.

An instance is a family with one list of arguments. Standard input is a pickled list of
`(name, option_calls)`, one for each family. An option call is `(method_name, args, kwargs)`.
The output is google_benchmark's JSON, in which each row's error message holds the family index
and the instance's arguments.
"""

import itertools
import json
import pickle
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from google_benchmark import _benchmark


def _report_arguments(family_index: int, state: Any) -> None:
    args = []
    with suppress(IndexError):
        for position in itertools.count():
            args.append(state.range(position))
    state.skip_with_error(json.dumps([family_index, args]))


if __name__ == "__main__":
    for index, (name, option_calls) in enumerate(pickle.load(sys.stdin.buffer)):
        benchmark = _benchmark.RegisterBenchmark(name, partial(_report_arguments, index))
        for option, args, kwargs in option_calls:
            getattr(benchmark, option)(*args, **kwargs)
    _benchmark.Initialize(["list", "--benchmark_format=json"])
    _benchmark.RunSpecifiedBenchmarks()
