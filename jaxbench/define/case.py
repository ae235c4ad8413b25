"""Define `Case`, which describes one call to time, and the related `Cycle` and `Skip`."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxbench.define.scope import capture_scope
from jaxbench.errors import suggest_choice

ALLOW_CHOICES = ("compile", "transfer", "constants", "cached", "gradient")
# One or more zero-based positions in `Case.args`.
Positions = int | Iterable[int]


class Skip(Exception):
    """Raised by a family's function to skip the case. The message is the reason."""


class Cycle:
    """An argument that cycles through `values`, one per call."""

    def __init__(self, *values: Any) -> None:
        if not values:
            raise ValueError("Cycle needs at least one value, as in Cycle(x, y); got none")
        self.values = values


class Case:
    """A call to time: `fn(*args)`, jitted, with its array arguments on the device.

    It runs under the mesh and the JAX settings that are active when it is created.

    Args:
        expect: a function that returns the reference result, which the output must match. It takes
            either no arguments or `args`.
        check: a predicate on the output, for when more than one output is correct. It takes the
            output, optionally followed by `args`.
        compare: a function that selects the part of the output to compare with the result of
            `expect`, or with the output of another version of the code.
        tolerance: the largest allowed relative error (the counter `max_error`). It overrides the
            automatic tolerance.
        jit: False to call `fn` without `jax.jit`, for eager or non-JAX code. An already jitted
            function is used unchanged.
        static: positions of the arguments that are static under `jit`.
        donate: positions of donated arguments. Each call gets a new copy, which is not timed.
        carry: positions of donated arguments that each call's output replaces for the next call.
            With several positions, the output must be a tuple that starts with their new values.
        host: positions of arguments that stay on the host, so that their transfer is timed.
        allow: any of "compile", "transfer", "constants" and "cached", to permit that behavior in
            the timed call, and "gradient", to permit a derivative rule that is not exact.
        x64: enables 64-bit mode even if no argument or axis has a 64-bit type.
        grad: also times the backward pass, as the counter `backward_ns`. Pass the positions of the
            arguments to differentiate, or True for all floating-point array arguments.
        items, bytes, flops: the items, bytes and floating-point operations that one call
            processes. They are reported as rates per second.
        counters: additional named values to report with the case.
    """

    # See `CapturedCase`, which a script's calls become.
    is_captured = False
    stage_seconds: dict[str, float] | None = None

    def __init__(
        self,
        fn: Callable[..., Any],
        *args: Any,
        expect: Callable[..., Any] | None = None,
        check: Callable[..., Any] | None = None,
        compare: Callable[[Any], Any] | None = None,
        tolerance: float | None = None,
        jit: bool = True,
        static: Positions = (),
        donate: Positions = (),
        carry: Positions = (),
        host: Positions = (),
        allow: str | Iterable[str] = (),
        x64: bool = False,
        grad: bool | Positions = False,
        items: float | None = None,
        bytes: float | None = None,
        flops: float | None = None,
        counters: Mapping[str, float] | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(
                f"fn must be callable, got {type(fn).__name__}; write Case(f, x), not Case(f(x))"
            )
        for option, value in (("expect", expect), ("check", check), ("compare", compare)):
            if value is not None and not callable(value):
                raise TypeError(
                    f"{option} must be a function, as in {option}=lambda ...: ...; "
                    f"got {type(value).__name__}"
                )
        if tolerance is not None and not 0 <= tolerance < 1:
            raise ValueError(
                f"tolerance is a relative error, at least 0 and below 1; got {tolerance}"
            )
        self.fn, self.args = fn, args
        self.expect, self.check, self.tolerance = expect, check, tolerance
        self.compare, self.jit, self.x64 = compare, jit, x64
        self.static = self._normalize_positions("static", static)
        self.donate = self._normalize_positions("donate", donate)
        self.carry = self._normalize_positions("carry", carry)
        self.host = self._normalize_positions("host", host)
        self.grad = grad if isinstance(grad, bool) else self._normalize_positions("grad", grad)
        self.allow = frozenset([allow] if isinstance(allow, str) else allow)
        for choice in self.allow.difference(ALLOW_CHOICES):
            raise ValueError(
                f"allow={choice!r} is not a valid choice.{suggest_choice(choice, ALLOW_CHOICES)}"
            )
        self.items, self.bytes, self.flops = items, bytes, flops
        self.counters = {name: float(value) for name, value in (counters or {}).items()}
        self.scope = capture_scope()

    @property
    def rows(self) -> list[tuple[Any, ...]]:
        """The argument tuples of successive calls: a single tuple unless an argument is a Cycle."""
        cycles = [arg.values if isinstance(arg, Cycle) else (arg,) for arg in self.args]
        period = math.lcm(*map(len, cycles))
        return [
            tuple(values[iteration % len(values)] for values in cycles)
            for iteration in range(period)
        ]

    @property
    def inputs(self) -> list[Any]:
        """The values that must be equal for the outputs of two cases to be compared."""
        return [arg.values if isinstance(arg, Cycle) else arg for arg in self.args]

    def select_compared_output(self, output: Any) -> Any:
        return self.compare(output) if self.compare else output

    @property
    def work(self) -> dict[str, float]:
        """The `items`, `bytes` and `flops` of one call, keyed by the name of the rate counter."""
        amount_by_unit = {"items": self.items, "bytes": self.bytes, "flops": self.flops}
        return {
            f"{unit}_per_second": float(amount)
            for unit, amount in amount_by_unit.items()
            if amount is not None
        }

    def _normalize_positions(self, option: str, value: Positions) -> tuple[int, ...]:
        """Return `value` as a tuple of validated argument positions for the parameter `option`."""
        positions = (value,) if isinstance(value, int) else tuple(value)
        for position in positions:
            if type(position) is not int or not 0 <= position < len(self.args):
                raise ValueError(
                    f"{option} takes argument positions, counted from 0; got {position!r}, "
                    f"but the case has {len(self.args)} argument(s)"
                )
        return positions
