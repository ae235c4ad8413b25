"""Deduplicates tuning candidates and compares their outputs before they are timed."""

import threading
from pathlib import Path

from jaxbench.commands.tune.candidates import CandidateGroup
from jaxbench.engine.worker_group import WorkerGroup
from jaxbench.protocol import CompareOutput, Ready, SaveOutput
from jaxbench.results.origin import hash_json
from jaxbench.results.record import CandidateMetadata

MAX_SAVED_OUTPUTS = 16


class CandidateValidator:
    """A validator that compares each new candidate of `group` with the earlier candidates.

    A candidate with the same program and inputs as an earlier one is marked as a duplicate. If
    `checks_outputs` is set, the other candidates are grouped into equivalence classes of equal
    outputs; see `_classify_output`.
    """

    def __init__(
        self, group: CandidateGroup, temporary_directory: Path, checks_outputs: bool
    ) -> None:
        self._group = group
        self._temporary_directory = temporary_directory
        self._checks_outputs = checks_outputs
        self._lock = threading.Lock()  # several worker slots validate candidates concurrently
        self._names_by_identity = {
            case.candidate_metadata.identity: name
            for name, case in group.cases.items()
            if case.candidate_metadata
            and case.candidate_metadata.identity
            and not case.candidate_metadata.duplicate_of
        }

    def list_missing_outputs(self) -> list[str]:
        """Return the names of the class representatives whose saved outputs do not exist.

        Outputs are temporary files, so a resumed run must save them again before it can compare
        later candidates with them. Only the first MAX_SAVED_OUTPUTS classes are considered.
        """
        names = list(self._group.build_equivalence_classes())[:MAX_SAVED_OUTPUTS]
        return [name for name in names if not self._get_output_directory(name).exists()]

    def validate_candidate(
        self, worker_group: WorkerGroup, variant_index: int, name: str, ready_reply: Ready
    ) -> bool:
        """Record the metadata of the candidate `name`, and return False if it is a duplicate.

        A duplicate does not need to be timed.
        """
        case = self._group.cases[name]
        with self._lock:
            if case.candidate_metadata:  # already validated, in a batch that was interrupted
                if name in self.list_missing_outputs():
                    self._save_output(
                        worker_group, variant_index, name, ready_reply.is_fully_checked
                    )
                return not case.candidate_metadata.duplicate_of
            case.metadata[0] = ready_reply.metadata
            candidate_metadata = CandidateMetadata(
                ready_reply.axis_values, ready_reply.is_fully_checked, ready_reply.identity
            )
            original_name = self._names_by_identity.get(ready_reply.identity or "")
            if original_name:
                candidate_metadata.duplicate_of = original_name
            elif self._checks_outputs and ready_reply.has_output:
                candidate_metadata.equivalence_class = self._classify_output(
                    worker_group, variant_index, name, ready_reply.is_fully_checked
                )
            if ready_reply.identity and not original_name:
                self._names_by_identity[ready_reply.identity] = name
            case.candidate_metadata = candidate_metadata
        return not original_name

    def _classify_output(
        self, worker_group: WorkerGroup, variant_index: int, name: str, is_checked: bool
    ) -> str:
        """Return the representative of the equivalence class of the candidate's output.

        Return `name` if no saved output is equal. Return "" if no comparison is needed, because a
        class exists, and this candidate and all classified candidates have passed their checks.
        """
        group, classes = self._group, self._group.build_equivalence_classes()
        member_metadata = (case.candidate_metadata for cases in classes.values() for case in cases)
        if (
            classes
            and is_checked
            and all(metadata and metadata.is_checked for metadata in member_metadata)
        ):
            return ""
        case = group.cases[name]
        saved_names = [
            class_name for class_name in classes if self._get_output_directory(class_name).exists()
        ]
        for representative in sorted(saved_names, key=lambda class_name: -len(classes[class_name])):
            comparison = worker_group.send_request(
                variant_index,
                CompareOutput(
                    str(self._get_output_directory(representative)),
                    group.format_label(representative),
                ),
            )
            if comparison.note and not case.output_status:
                case.output_status, case.note = comparison.verdict, comparison.note
            if comparison.verdict == "equal":
                # If max_error is the tuning metric, it must be measured against the case's
                # reference output, not against the output of another candidate.
                is_error_metric = group.record.metric == "max_error"
                if case.metadata[0] and case.metadata[0].max_error is None and not is_error_metric:
                    case.metadata[0].max_error = comparison.max_error
                return representative
        if len(saved_names) < MAX_SAVED_OUTPUTS:
            self._save_output(worker_group, variant_index, name, is_checked)
        return name

    def _save_output(
        self, worker_group: WorkerGroup, variant_index: int, name: str, is_checked: bool
    ) -> None:
        """Save the output of the candidate `name`, which may be gone when another one needs it.

        Candidates that pass their own checks are not compared, so they need no deviations.
        """
        request = SaveOutput(str(self._get_output_directory(name)), not is_checked)
        worker_group.send_request(variant_index, request)

    def _get_output_directory(self, name: str) -> Path:
        return self._temporary_directory / f"output-{hash_json(name)}"
