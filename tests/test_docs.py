"""Tests of the examples and links in README.md and docs/.

A Python block that starts with `# name.py` is a file of a small project. Any other Python block is
a script. Each shell command runs in a copy of the project, with extra flags that shorten the run.
If a command would take minutes, or needs the network or a cluster, only its flags and its case
selection are checked.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import pytest
from conftest import HEADER, run_jaxbench
from markdown_it import MarkdownIt
from repositories import create_commit, run_git

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FROZEN_DIRECTORY = ROOT / "tests/frozen"
MEASUREMENT_COMMANDS = ("run", "ab", "explain", "bisect", "tune", "track")
# The content of any bench file that the docs name but do not define, such as bench.py.
STUB_BENCH = HEADER + 'jb.register(lambda: jb.Case(time.sleep, 0.001, jit=False), name="sleep")\n'
PASTED_TABLES = "Before:\nBM_a/8  20 ns  20 ns  100\n\nAfter:\nBM_a/8  10 ns  10 ns  100\n"


@cache
def parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def find_code_blocks(language):
    """Return ("page:line", code) for each fenced block in `language`."""
    return [
        (f"{page.name}:{token.map[0] + 1}", token.content)
        for page in PAGES
        for token in parse_page(page)
        if token.type == "fence" and token.info == language
    ]


def parse_file_name(code):
    """Return the file name in the first-line comment of `code`, or None if there is none."""
    return (match := re.match(r"# (\S+\.py)\n", code)) and match[1]


FILE_BLOCKS = {
    parse_file_name(code): code for _, code in find_code_blocks("python") if parse_file_name(code)
}
SCRIPT_BLOCKS = {
    location: code for location, code in find_code_blocks("python") if not parse_file_name(code)
}


def parse_commands(block):
    """Yield the argv of each command in `block`, without variable assignments or redirections.

    For a pipeline, yield only the last command.
    """
    for line in block.replace("\\\n", " ").splitlines():
        argv = shlex.split(line, comments=True)
        while "|" in argv or (argv and re.match(r"\w+=", argv[0])):
            argv = argv[1:]
        if argv:
            yield argv[: argv.index(">")] if ">" in argv else argv


def convert_to_jaxbench_args(argv):
    """Return the `jaxbench` arguments equivalent to `argv`, or None for any other command."""
    match argv:
        case ["jaxbench", *remaining_args]:
            return remaining_args
        case ["python", "scripts/bench.py", *remaining_args]:
            return ["run", *(arg for arg in remaining_args if not arg.startswith("--cuda"))]
        case ["python", file, *remaining_args] if Path(file).name.startswith("bench_"):
            return ["run", file, *remaining_args]
        case ["sbatch", *remaining_args]:
            script = next(arg for arg in remaining_args if arg.endswith(".sbatch"))
            return ["run", *remaining_args[remaining_args.index(script) + 1 :]]


COMMANDS = {
    shlex.join(argv): argv for _, block in find_code_blocks("sh") for argv in parse_commands(block)
}


def run_python(*args, cwd):
    result = subprocess.run([sys.executable, *args], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_jaxbench_checked(*args, **kwargs):
    """Run jaxbench, assert that it exits with 0, and return its stdout."""
    result = run_jaxbench(*args, **kwargs)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def template_project(tmp_path_factory):
    """A git repository with the examples, the bundled suites and the files that the docs define."""
    directory = tmp_path_factory.mktemp("docs")
    shutil.copytree(ROOT / "examples", directory / "examples")
    for suite in ROOT.glob("bench_*.py"):
        shutil.copy(suite, directory)
    create_commit(directory, "The docs' files", FILE_BLOCKS)
    return directory


@pytest.fixture
def project(template_project, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    return shutil.copytree(template_project, tmp_path / "project")


def test_docs_contain_files_scripts_and_commands():
    assert FILE_BLOCKS and SCRIPT_BLOCKS and any(map(convert_to_jaxbench_args, COMMANDS.values()))
    assert len(FILE_BLOCKS) + len(SCRIPT_BLOCKS) == len(find_code_blocks("python")), (
        "two Python blocks have the same file name"
    )


@pytest.mark.parametrize("file_name", FILE_BLOCKS)
def test_documented_file_runs(project, file_name):
    if file_name.startswith("bench"):
        flags = ["--benchmark_dry_run", "--benchmark_format=json"]
        if file_name == "bench_nearest.py":  # The largest block size is intentionally incorrect.
            flags.append("--axis=bp=512")
        stdout = run_jaxbench_checked("run", file_name, *flags, cwd=project)
        assert any(row["real_time"] > 0 for row in json.loads(stdout)["benchmarks"])
    elif not any(
        re.search(rf"(from|import) {Path(file_name).stem}\b", code) for code in FILE_BLOCKS.values()
    ):
        run_python(file_name, cwd=project)


@pytest.mark.parametrize("location", SCRIPT_BLOCKS)
def test_documented_script_runs(project, location):
    (project / "script.py").write_text(SCRIPT_BLOCKS[location])
    if "**jb.tuned(" in SCRIPT_BLOCKS[location]:
        [argv] = (
            command_argv for command_argv in COMMANDS.values() if "tuned.json" in command_argv
        )
        run_jaxbench_checked(*argv[1:], "--axis=bq=256", "--axis=bp=512", cwd=project)
    run_python("script.py", cwd=project)


def get_flag_values(flag, args):
    """Return every value of `flag` in `args`, from both `--flag VALUE` and `--flag=VALUE`."""
    tokens = [part for arg in args for part in (arg.split("=", 1) if arg[:2] == "--" else [arg])]
    return [tokens[index + 1] for index, token in enumerate(tokens[:-1]) if token == flag]


def assert_flags_parse(args, project):
    """Assert that the parser accepts `args`, without running the command.

    An unknown flag is appended to stop the command. The parser reports that flag only after it has
    accepted all earlier arguments.
    """
    result = run_jaxbench(*args, "--no-such-flag", cwd=project)
    assert result.returncode == 2 and "unknown flag --no-such-flag" in result.stderr, result.stderr


@cache
def list_case_names(template_project, target, *flags):
    return run_jaxbench_checked(
        "run", target, *flags, "--benchmark_list_tests", cwd=template_project
    ).splitlines()


def assert_selects_cases(args, template_project):
    """Assert that `args` select at least one case, and that each `axis:` side matches a case."""
    sides = [side for flag in ("--before", "--after") for side in get_flag_values(flag, args)]
    flags = [
        f"{flag}={value}"
        for flag in ("--benchmark_filter", "--axis")
        for value in get_flag_values(flag, args)
    ]
    names = list_case_names(template_project, args[1], *flags)
    assert names
    for side in sides:
        if side.startswith("axis:"):
            name_component = side.removeprefix("axis:").replace("=", ":")
            assert any(name_component in name.split("/") for name in names), side


def check_report_command(args, project):
    """Run the report command `args` on copies of files in tests/frozen.

    The copies get the file names that `args` use. Assert that the command succeeds and writes a
    report.
    """
    output_names = get_flag_values("--out", args)
    inputs = [arg for arg in args if re.search(r"\.(json|txt)$", arg) and arg not in output_names]
    if args[0] == "history":
        shutil.copytree(FROZEN_DIRECTORY / "store", project / args[1])
        for tag in get_flag_values("--since", args):
            points = json.loads(
                run_jaxbench_checked("history", FROZEN_DIRECTORY / "store", "--format=json")
            )["points"]
            args[args.index(tag)] = points[-1]["side"]
    elif args[0] == "merge":
        is_paired = set(get_flag_values("--format", args)) - {"json"}
        shards = sorted(FROZEN_DIRECTORY.glob("ab_shard_*" if is_paired else "run_shard_*"))
        args = [*(arg for arg in args if arg not in inputs), *shards]
    else:
        is_paired = args[0] == "compare" and len(inputs) == 1
        saved_json = (
            FROZEN_DIRECTORY / ("ab_shard_1.json" if is_paired else "run_after.json")
        ).read_text()
        for name in inputs:
            (project / name).write_text(PASTED_TABLES if name.endswith(".txt") else saved_json)
    stdout = run_jaxbench_checked(*args, cwd=project, input=PASTED_TABLES)
    assert stdout or all((project / name).stat().st_size for name in output_names)


def check_measurement_command(argv, args, project, template_project):
    """Run a measurement command if it is quick, or else check its flags and case selection.

    `argv` is the command as the docs show it, and `args` are the equivalent jaxbench arguments.
    """
    separator_index = args.index("--") if "--" in args else len(args)
    args, passthrough_args = args[:separator_index], args[separator_index:]
    command, target = args[:2]
    is_stub = target.endswith(".py") and not (project / target).exists()
    if is_stub:
        create_commit(project, "Add a stub bench file", {target: STUB_BENCH})
    is_small = target in FILE_BLOCKS or is_stub
    is_offline = not any(re.search(r"\b(pip|python):|gpu$", arg) for arg in args)
    if command == "run" and argv[0] == "python" and target in FILE_BLOCKS:
        assert run_python(*args[1:], "--benchmark_dry_run", *passthrough_args, cwd=project)
    elif command == "run" and is_small and is_offline:
        assert run_jaxbench_checked(*args, "--benchmark_dry_run", *passthrough_args, cwd=project)
    elif command == "ab" and target in FILE_BLOCKS and is_offline:
        for side in get_flag_values("--before", args):
            if side.startswith("git:") and "HEAD" not in side:
                run_git(project, "tag", "--force", side.removeprefix("git:"))
        stdout = run_jaxbench_checked(*args, "--tolerance=900", *passthrough_args, cwd=project)
        assert stdout or get_flag_values("--out", args)
    else:
        assert_flags_parse(args, project)
        if not is_stub:
            assert_selects_cases(args, template_project)


@pytest.mark.parametrize("command", COMMANDS)
def test_documented_command_is_valid(project, template_project, command):
    argv = COMMANDS[command]
    for arg in argv:
        if re.fullmatch(r"(scripts|examples|tests)/[\w/.]+", arg):
            assert (ROOT / arg).exists()
    if not (args := convert_to_jaxbench_args(argv)):
        return
    if args[0] in MEASUREMENT_COMMANDS:
        check_measurement_command(argv, args, project, template_project)
    elif "--confirm" in args:  # test_confirm.py runs --confirm end to end.
        assert_flags_parse(args, project)
    elif args[0] in ("compare", "rank", "merge", "history"):
        check_report_command(args, project)
    else:
        assert_flags_parse(args, project)


def collect_anchors(page):
    """Return the anchors that GitHub generates from the headings of `page`."""
    slugs = []
    for opening_token, heading in zip(parse_page(page), parse_page(page)[1:], strict=False):
        if opening_token.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            slugs.append(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    duplicate_slugs = (
        f"{slug}-{duplicate_index}"
        for slug in slugs
        for duplicate_index in range(1, slugs.count(slug))
    )
    return {*slugs, *duplicate_slugs}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken_links = []
    for token in (child for parent in parse_page(page) for child in parent.children or []):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and not re.match(r"\w+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = (page.parent / path).resolve() if path else page
            is_page = target.suffix == ".md"
            if not target.exists() or (
                anchor and is_page and anchor not in collect_anchors(target)
            ):
                broken_links.append(link)
    assert not broken_links
