"""Helpers that create Git repositories for tests."""

import subprocess


def run_git(directory, *args):
    """Run git with `args` in `directory`, and return its stripped standard output."""
    identity_flags = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    return subprocess.check_output(
        ["git", *identity_flags, "-C", directory, *args], text=True
    ).strip()


def write_files(directory, files):
    """Write `files`, which maps paths relative to `directory` to their text."""
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def create_commit(directory, message, files):
    """Write `files`, commit all changes, and return the new commit as the string `git:HASH`.

    Initialize a repository in `directory` if it has none.
    """
    if not (directory / ".git").exists():
        directory.mkdir(exist_ok=True)
        run_git(directory, "init", "-q", "-b", "main")
    write_files(directory, files)
    run_git(directory, "add", "-A")
    run_git(directory, "commit", "-q", "--allow-empty", "-m", message)
    return "git:" + run_git(directory, "rev-parse", "HEAD")
