"""Lists the versions between `--good` and `--bad`: commits, or the releases of a package."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from jaxbench.errors import UsageError
from jaxbench.sides.environments import run_uv
from jaxbench.sides.git import find_repository, resolve_commit, run_git
from jaxbench.sides.side import parse_side, resolve_interpreter
from jaxbench.text import print_message


@dataclass
class History:
    """The versions that `bisect` searches.

    Each version is called a point, and is identified by a spec such as `git:HASH` or
    `pip:jax==0.4.31`.
    """

    good: str
    bad: str
    shared_specs: list[str]  # the specs that `--good` and `--bad` have in common

    noun = "version"  # the word for a point in messages

    def list_points(self, start: str, end: str) -> list[str]:
        """Return the points from the last common ancestor of `start` and `end` through `end`."""
        raise NotImplementedError

    def list_parents(self, point: str) -> list[str]:
        """Return the parent commits of `point`, or [] if it is not a commit."""
        return []

    def shorten_point(self, point: str) -> str:
        """Return `point` in the abbreviated form that messages use."""
        return point

    def describe_point(self, point: str) -> str:
        """Return the subject and date of `point`, or "" if it is not a commit."""
        return ""


@dataclass
class CommitHistory(History):
    """The commits of the repository whose root directory is `tree`."""

    tree: Path

    noun = "commit"

    def list_points(self, start: str, end: str) -> list[str]:
        try:
            merge_base = run_git(
                self.tree, "merge-base", _strip_git_prefix(start), _strip_git_prefix(end)
            )
        except UsageError:
            raise UsageError(
                f"{self.shorten_point(start)} and {self.shorten_point(end)} have no common "
                "ancestor; if the clone is shallow, run git fetch --unshallow"
            ) from None
        output = run_git(
            self.tree,
            "rev-list",
            "--parents",
            "--ancestry-path",
            f"{merge_base}..{_strip_git_prefix(end)}",
        )
        parents_by_commit = {
            commit: parent_commits
            for commit, *parent_commits in map(str.split, output.splitlines())
        }
        commits = [_strip_git_prefix(end)]
        # Follow each commit's earliest-listed parent that leads to `merge_base`.
        while commits[-1] != merge_base:
            commits.append(
                next(
                    parent
                    for parent in parents_by_commit[commits[-1]]
                    if parent == merge_base or parent in parents_by_commit
                )
            )
        return [f"git:{commit}" for commit in reversed(commits)]

    def list_parents(self, point: str) -> list[str]:
        return [
            f"git:{parent}"
            for parent in run_git(self.tree, "rev-parse", f"{_strip_git_prefix(point)}^@").split()
        ]

    def shorten_point(self, point: str) -> str:
        return point[: len("git:") + 12]

    def describe_point(self, point: str) -> str:
        return run_git(
            self.tree,
            "log",
            "-1",
            "--no-show-signature",
            "--format=%s (%as)",
            _strip_git_prefix(point),
        )


def list_first_parent_commits(tree: Path, revisions: str) -> tuple[list[str], int]:
    """Return the first-parent history of commit B, oldest first, and the index of commit A in it.

    `revisions` is a range `A..B`, where B defaults to HEAD, or one revision that is both A and B.
    """
    start_revision, separator, end_revision = revisions.partition("..")
    if end_revision.startswith(".") or not start_revision:
        raise UsageError(f"{revisions} is neither a revision nor a range A..B")
    start = resolve_commit(tree, _strip_git_prefix(start_revision))
    end = resolve_commit(tree, _strip_git_prefix(end_revision) or "HEAD") if separator else start
    commits = run_git(tree, "rev-list", "--first-parent", "--reverse", end).split()
    if start not in commits:
        raise UsageError(
            f"{start_revision} is not a first-parent ancestor of {end_revision or 'HEAD'}; a "
            "range goes from old to new, and excludes the commits of merged branches"
        )
    return commits, commits.index(start)


def _strip_git_prefix(point: str) -> str:
    return point.removeprefix("git:")


@dataclass
class ReleaseHistory(History):
    """The releases of one package that are available for the interpreter `python`."""

    python: str

    noun = "release"

    def list_points(self, start: str, end: str) -> list[str]:
        """Return the releases from `start` through `end`.

        uv cannot list releases, so this method repeatedly resolves the newest release that is older
        than the previous result. Resolving respects uv's configuration, and omits pre-releases and
        releases that are yanked or need another Python.
        """
        package_name, start_version = _parse_pin(start)
        points, version = [end], _parse_pin(end)[1]
        while (
            version := self._resolve_newest_version(f"{package_name}>{start_version},<{version}")
        ) > start_version:
            points.append(f"{end.partition('==')[0]}=={version}")
        return [start, *reversed(points)]

    def _resolve_newest_version(self, requirement: str) -> Version:
        """Return the newest version that satisfies `requirement`, or 0.dev0 if there is none."""
        flags = ["--no-deps", "--no-header", "--no-annotate", "--prerelease=disallow"]
        try:
            output = run_uv(
                "pip", "compile", *flags, "--python", self.python, "-", stdin=requirement
            )
        except UsageError as error:
            if "No solution found" not in str(error):
                raise
            return Version("0.dev0")
        return Version(output.strip().rpartition("==")[2])


def _parse_pin(point: str) -> tuple[str, Version]:
    """Return the package name and the version of a point such as `pip:jax==0.4.31`."""
    try:
        requirement = Requirement(point.removeprefix("pip:"))
        [clause] = requirement.specifier
        if clause.operator == "==":
            return requirement.name, Version(clause.version)
    except (InvalidRequirement, InvalidVersion, ValueError):
        pass
    raise UsageError(f"{point} is not one release of one package, such as pip:jax==0.4.31")


def build_history(good: Sequence[str], bad: Sequence[str], bench_directory: Path) -> History:
    """Return the history between `good` and `bad`, the specs of `--good` and `--bad`.

    If `bad` is empty, it defaults to `good` with the git: revision replaced by HEAD. If `good` has
    no git: spec, its first pip: release is replaced by the installed release instead.
    `bench_directory` is the directory of the bench file, and is used to find the repository.
    """
    good_side, _ = parse_side(good), parse_side(bad)
    if good_side.saved:
        raise UsageError("a saved: side has no history to search; give git: or pip: sides")
    if not bad:
        varying_spec = (
            f"git:{good_side.git}"
            if good_side.git
            else next((f"pip:{requirement}" for requirement in good_side.pip), None)
        )
        bad = [_get_current_spec(spec) if spec == varying_spec else spec for spec in good]
    shared_specs = [spec for spec in good if spec in bad]
    good_only_specs, bad_only_specs = (
        [spec for spec in specs if spec not in shared_specs] for specs in (good, bad)
    )
    kinds = [spec.partition(":")[0] for spec in good_only_specs + bad_only_specs]
    if not kinds and (good_side.git or good_side.pip):
        raise UsageError(
            "--good and --bad are the same; give --good an older revision or release than --bad"
        )
    if len(good_only_specs) != 1 or kinds not in (["git", "git"], ["pip", "pip"]):
        raise UsageError(
            "--good and --bad must differ in their git: revision, or in one pip: release, and be "
            "identical otherwise (a package's dependencies change with it automatically)"
        )
    if kinds[0] == "pip":
        (good_package, good_version), (bad_package, bad_version) = (
            _parse_pin(good_only_specs[0]),
            _parse_pin(bad_only_specs[0]),
        )
        if good_package.lower() != bad_package.lower():
            raise UsageError(
                f"--good names {good_package} and --bad names {bad_package}; both must name "
                "releases of one package"
            )
        if good_version >= bad_version:
            raise UsageError(
                f"--good must be the older release, and {good_version} is not before {bad_version}"
            )
        return ReleaseHistory(
            good_only_specs[0], bad_only_specs[0], shared_specs, resolve_interpreter(good_side)
        )
    tree = find_repository(bench_directory, Path.cwd())
    start, end = (
        f"git:{resolve_commit(tree, _strip_git_prefix(spec))}"
        for spec in good_only_specs + bad_only_specs
    )
    history = CommitHistory(start, end, shared_specs, tree)
    if start == end:
        raise UsageError(
            f"{good_only_specs[0]} and {bad_only_specs[0]} are the same commit; give --good an "
            "older commit than --bad"
        )
    if len(history.list_points(start, end)) == 1:
        raise UsageError(
            f"--good must be the older commit, but {good_only_specs[0]} comes after "
            f"{bad_only_specs[0]}"
        )
    if bad_only_specs == ["git:HEAD"]:
        warn_if_uncommitted(tree)
    return history


def warn_if_uncommitted(tree: Path) -> None:
    if run_git(tree, "status", "--short", "--untracked-files=no"):
        print_message("uncommitted changes are not measured")


def _get_current_spec(spec: str) -> str:
    """Return `git:HEAD` for a git `spec`, or the installed release for a pip `spec`."""
    if spec.startswith("git:"):
        return "git:HEAD"
    package_name = _parse_pin(spec)[0]
    try:
        return f"{spec.partition('==')[0]}=={metadata.version(package_name)}"
    except metadata.PackageNotFoundError:
        raise UsageError(
            f"{package_name} is not installed here, so --bad must name a release"
        ) from None
