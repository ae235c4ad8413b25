"""The command line: each module parses flags, calls a command and returns an exit status."""
