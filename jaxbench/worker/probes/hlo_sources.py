"""Parses a compiled program's HLO text to find the source of each operation."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from jaxbench.worker.load.redirect import is_harness_file, is_user_file
from jaxbench.worker.probes import layers
from jaxbench.worker.probes.layers import LAYER_SCOPE_PREFIX

PassDirection = Literal["forward", "backward", "other"]

_QUOTED = r'"((?:[^"\\]|\\.)*)"'
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = .*? ([a-z][\w-]*)\((.*)")
_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) .*\{$")
_TRANSFORM = re.compile(r"(\w+)\((.*)\)")
_INTERNAL_SCOPE = re.compile(
    r"while|body|cond|branch_\d+\w*|checkpoint|rematted_computation|remat\d?|scan|shard_map"
    r"|\w+_call(_jaxpr)?|.*->.*|"
)
# If a fusion contains one of these opcodes, that instruction determines the fusion's source. The
# fusion's own metadata describes only its root instruction.
_EXPENSIVE_OPCODES = ("dot", "convolution", "custom-call")


class Frame(NamedTuple):
    """A Python stack frame. `function` is empty if XLA did not record it."""

    file: str
    line: int
    function: str


@dataclass(frozen=True)
class OperationSource:
    """The named scopes, stack frames and autodiff direction of an HLO operation."""

    scopes: tuple[str, ...] = ()  # `scopes` and `frames` are both ordered outermost first
    frames: tuple[Frame, ...] = ()
    direction: PassDirection = "other"


class _Instruction(NamedTuple):
    opcode: str
    tail: str  # the instruction's text from its operands onwards


def build_source_resolver(hlo_text: str) -> Callable[[str], OperationSource]:
    """Return a function that maps the name of an operation in `hlo_text` to its source.

    An operation that XLA generated has no source metadata, so it gets the source of the nearest
    operation in the dataflow graph that has metadata.
    """
    instructions: dict[str, _Instruction] = {}
    names_by_computation: dict[str, list[str]] = {}
    user_names: dict[str, list[str]] = defaultdict(list)
    computation_body: list[str] = []
    for line in hlo_text.splitlines():
        if match := _COMPUTATION.match(line):
            computation_body = names_by_computation[match[1]] = []
        elif match := _INSTRUCTION.match(line):
            instructions[match[1]] = _Instruction(match[2], match[3])
            computation_body.append(match[1])
            for operand in _list_referenced_names(match[3]):
                user_names[operand].append(match[1])
    get_frames = _build_frame_resolver(hlo_text)

    @cache
    def find_direct_source(name: str) -> OperationSource | None:
        """Return the source of instruction `name` or of an instruction fused into it, or None."""
        opcode, tail = instructions[name]
        fused_names = [
            member
            for callee in _list_referenced_names(tail)
            for member in names_by_computation.get(callee, ())
        ][::-1]
        fused_names = fused_names if opcode == "fusion" else []
        expensive_names = (
            member for member in fused_names if instructions[member].opcode in _EXPENSIVE_OPCODES
        )
        texts = (instructions[member].tail for member in (*expensive_names, name, *fused_names))
        return next(filter(None, (_parse_source(text, get_frames) for text in texts)), None)

    def iter_nearest_names(name: str) -> Iterator[str]:
        """Yield `name` and the instructions connected to it, in breadth-first order."""
        queue, visited = deque([name]), {name}
        while queue:
            yield (current_name := queue.popleft())
            neighbors = user_names[current_name] + _list_referenced_names(
                instructions[current_name].tail
            )
            unvisited = [
                neighbor
                for neighbor in dict.fromkeys(neighbors)
                if neighbor in instructions and neighbor not in visited
            ]
            visited.update(unvisited)
            queue += (
                neighbor for neighbor in unvisited if instructions[neighbor].opcode != "constant"
            )

    def resolve_source(name: str) -> OperationSource:
        nearest_names = iter_nearest_names(name) if name in instructions else ()
        return next(filter(None, map(find_direct_source, nearest_names)), OperationSource())

    return resolve_source


def _list_referenced_names(text: str) -> list[str]:
    return re.findall(r"%([\w.\-]+)", text.partition(", metadata=")[0])


def _parse_source(
    instruction_text: str, get_frames: Callable[[int], tuple[Frame, ...]]
) -> OperationSource | None:
    """Return the source in the metadata of `instruction_text`, or None if it has none."""
    op_name = re.search(f"op_name={_QUOTED}", instruction_text)
    if frame_id := re.search(r"stack_frame_id=(\d+)", instruction_text):
        frames = get_frames(int(frame_id[1]))
    # Older XLA versions record a file and a line instead of a stack frame.
    elif location := re.search(rf"source_file={_QUOTED} source_line=(\d+)", instruction_text):
        frames = (Frame(_unescape_string(location[1]), int(location[2]), ""),)
    else:
        frames = ()
    # Without frames or a scope path, `op_name` is only the name of an argument.
    if not op_name or not (frames or "/" in op_name[1]):
        return None
    scope_path = _unescape_string(op_name[1]).partition(";")[0].rpartition("/")[0]
    is_backward, is_forward = "transpose(" in scope_path, "jvp(" in scope_path
    direction: PassDirection = "backward" if is_backward else "forward" if is_forward else "other"
    return OperationSource(_parse_scopes(scope_path), frames, direction)


def _parse_scopes(path: str) -> tuple[str, ...]:
    """Return the scopes in an `op_name` path, without transforms and JAX's internal scopes."""
    scopes: list[str] = []
    for part in path.split("/"):
        while match := _TRANSFORM.fullmatch(part):
            part = "" if match[1] in ("jit", "pjit") else match[2]
        # A model library may add a scope for the layer's class, which duplicates the layer's scope.
        is_class_scope = (
            scopes
            and scopes[-1][0] == LAYER_SCOPE_PREFIX
            and re.fullmatch(r"(\w+\.)+[A-Z]\w*", part)
        )
        if not _INTERNAL_SCOPE.fullmatch(part) and not is_class_scope:
            # An operation that is rematerialized in the backward pass repeats its scope path.
            scopes[0 if scopes[:1] == [part] else len(scopes) :] = [part]
    return tuple(scope.removeprefix(LAYER_SCOPE_PREFIX) for scope in scopes)


def _build_frame_resolver(hlo_text: str) -> Callable[[int], tuple[Frame, ...]]:
    """Return a function that maps a stack frame ID to the user's frames, outermost first.

    If a stack has no frame in a user file, the function returns only its innermost frame.
    """

    def parse_table(title: str) -> dict[int, str]:
        rows = re.search(rf"^{title}\n((?:\d.*\n)*)", hlo_text, re.M)
        return {
            int(row_id): row for row_id, row in re.findall(r"(\d+) (.*)", rows[1] if rows else "")
        }

    def parse_integer_fields(row: str) -> dict[str, int]:
        return {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", row)}

    files, functions, locations, stack_frames = map(
        parse_table, ("FileNames", "FunctionNames", "FileLocations", "StackFrames")
    )
    # Frame 1 has no parent, so its `parent_frame_id` stands for ID 0. The same offset applies to
    # the `parent_frame_id` of every frame.
    id_offset = parse_integer_fields(stack_frames[1])["parent_frame_id"] if stack_frames else 0

    @cache
    def get_frames(frame_id: int) -> tuple[Frame, ...]:
        frames = []
        while frame_id in stack_frames:
            frame_fields = parse_integer_fields(stack_frames[frame_id])
            location = parse_integer_fields(locations[frame_fields["file_location_id"]])
            file = files[location["file_name_id"]]
            function = functions[location["function_name_id"]]
            frames.append(
                Frame(
                    _unescape_string(file[1:-1]), location["line"], _unescape_string(function[1:-1])
                )
            )
            frame_id = frame_fields["parent_frame_id"] - id_offset
        # Drop the innermost jaxbench frame and its callers, which are not part of the user's call.
        harness_indices = [
            index
            for index, frame in enumerate(frames)
            if is_harness_file(frame.file) and frame.file != layers.__file__
        ]
        call_frames = frames[: harness_indices[0] if harness_indices else None][::-1]
        return tuple(
            [frame for frame in call_frames if is_user_file(frame.file)] or call_frames[-1:]
        )

    return get_frames


def _unescape_string(text: str) -> str:
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
