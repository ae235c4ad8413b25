"""Redact tokens and passwords from reports and saved files, which are often published."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

# Matches the name of a variable or flag that holds a secret. Keywords such as TOKEN match anywhere
# in the name. Keywords such as KEY match only at its end, so SSH_KEY matches and KEY_DIM does not.
# The names of counts, such as NUM_KEYS, are excluded.
_SECRET_NAME_PATTERN = (
    r"[\w-]*(?:TOKEN(?!S|IZ)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|API_?KEY|COOKIE|SIGNATURE|WEBHOOK)"
    r"[\w-]*|(?!(?:[\w-]*[_-])?(?:N|NUM|MAX|MIN)[_-](?:[\w-]*[_-])?KEYS\b)"
    r"(?:[\w-]*[_-])?(?:KEYS?|PASS|PWD|PW|PIN|PAT|DSN|SIG|CREDS?|AUTH|AUTHORIZATION)"
)
_SECRET_NAME = re.compile(_SECRET_NAME_PATTERN, re.I)
_PERFORMANCE_SETTING_NAME = re.compile(
    r"(XLA|JAX|PJRT|OMP|KMP|GOMP|MKL|OPENBLAS|CUDA|CUDNN|CUBLAS|NCCL|MALLOC|LD|GLIBC|LIBTPU)_"
    r"|NVIDIA_TF32|(HIP|ROCR)_VISIBLE|TF_(CPP|CUDNN|ENABLE|FORCE|GPU|NUM|XLA)_|PYTHON|NPROC"
)
# A value that is unlikely to be a secret: a number, a version, a short word or the empty string.
_NON_SECRET_VALUE = re.compile(
    r"[-+v]?[\d.,x]{1,10}(e-?\d+)?|[A-Za-z][a-z]{0,9}([_-][a-z]{1,10})?(8|16|32|64)?|[A-Z]{1,5}|"
)
# A word, a number or a camelCase identifier, as opposed to a random string.
_WORD_OR_NUMBER = re.compile(
    r"\d{0,10}([A-Z]?[a-z]{0,15}|[A-Z]{1,15})(\d|16|32|64)?|\d+([ex]\d+)+"
    r"|([A-Za-z]|[A-Z]?[a-z]{2,15}([A-Z][a-z]{2,15})+|[A-Za-z][a-z]{2,15})\d{0,4}"
)
# Matches the names of secrets whose values count as secret even if they are natural-language text.
_PASSWORD_NAME = re.compile("PASS|SECRET", re.I)
_COMMIT_HASH = re.compile(r"[0-9a-f]{7,12}|[0-9a-f]{40}|[0-9a-f]{64}")
_VALUE_PATTERN = r"""(?!<hidden)(?P<value>"[^"]*"|'[^']*'|[^\s&;'"]+)"""
# Secrets that are recognizable without a name: URL credentials, webhook paths, and tokens with a
# known prefix. In each pattern, the group `value` is the secret.
_CREDENTIAL_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"://(?!git@|<hidden)(?P<value>[^/\s]+|[^/\s:]+:(?!\d+/)\S+)@",
        r"""(?:://(?:web)?hooks?\.[^/\s]+|://[^\s'"]*?(?:\.|/)(?:web)?hook[^/\s'"]*)/"""
        r"""(?P<value>(?=[^\s'"]*\d)[\w/%@=?&.:-]{16,})""",
        r"\b(?P<value>(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-|AKIA)"
        r"(?=[\w-]*[A-Z\d])[\w-]*[A-Za-z\d]{16}[\w-]*)",
    )
]
# The patterns above, and those for `TOKEN=value`, `--token value` and HTTP credentials.
_ALL_SECRET_PATTERNS = _CREDENTIAL_PATTERNS + [
    re.compile(pattern, re.I)
    for pattern in (
        rf"(?<![\w-])(?:{_SECRET_NAME_PATTERN})={_VALUE_PATTERN}",
        rf"(?<![\w-])(?=--)(?:{_SECRET_NAME_PATTERN}) +(?!-){_VALUE_PATTERN}",
        rf"(?:\bBearer|Authorization: *(?:Basic|token)|(?:-u|--user)(?= +\S+:)) +{_VALUE_PATTERN}",
    )
]
_URL_TOKEN = re.compile(r"(?<=[/=:])(?=[\w-]*[A-Za-z])(?=[\w-]*\d)[\w-]*[A-Za-z\d]{16}[\w-]*")
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]{3,64})["']? *[=:] *["']?([^\s"',]+)""")
_ALPHANUMERIC_RUN = re.compile(r"[A-Za-z0-9]+")
# Arguments that select cases or axis values are never treated as secrets.
_SELECTION_FLAGS, _AXIS_SIDE = ("--axis", "--benchmark_filter"), re.compile(r"(--\w+=)?axis:")
# A secret shorter than MIN_MATCH_LENGTH is not searched for, because it would match unrelated text.
# MIN_MATCH_LENGTH is also the length of the shortest fragment that `_replace_fragments` detects.
# A message may truncate a secret, so `redact_message` also searches for the secret's first
# MAX_PREFIX_LENGTH characters.
MIN_MATCH_LENGTH, MAX_PREFIX_LENGTH = 6, 16
# Matches an `env:NAME=VALUE` argument whose value has been masked.
MASKED_VARIABLE = re.compile(r"(?P<prefix>.*env:(?P<name>\w+)=)<hidden (?P<digest>\w+)>")

# The `(name, value)` pairs that `register_arguments` has recorded. A name may be empty.
_registered_arguments: list[tuple[str, str]] = []


def is_performance_setting(name: str) -> bool:
    """Return whether the environment variable `name` configures JAX, Python or a native library."""
    return bool(_PERFORMANCE_SETTING_NAME.match(name))


def is_secret_name(name: str) -> bool:
    """Return whether `name` suggests that its variable, flag or file holds a secret.

    The shell's PWD variable is exempt, because it holds the working directory.
    """
    return bool(_SECRET_NAME.fullmatch(name)) and name != "PWD"


def is_storable_variable(name: str, value: str) -> bool:
    """Return whether the `value` of the environment variable `name` may be saved in the cache.

    `value` must contain no secret and no URL. In addition, either `name` must be a performance
    setting, or `value` must consist of words and numbers or be a list of existing paths.
    """
    if _list_secrets(name, value) or "://" in value:
        return False
    is_path_list = all(map(os.path.exists, value.split(os.pathsep)))
    return is_performance_setting(name) or _is_natural_language(value) or is_path_list


def contains_secret(text: str, is_source_code: bool) -> bool:
    """Return whether the file content `text` contains a secret.

    Detect `_CREDENTIAL_PATTERNS`, and the secrets that `redact_secrets` masks. If `is_source_code`
    is True, ignore credentials that consist of words and numbers. If it is False, also detect
    assignments such as `TOKEN=value` in an .env file or `"token": "value"` in JSON.
    """
    matched_values = [
        match["value"] for pattern in _CREDENTIAL_PATTERNS for match in pattern.finditer(text)
    ]
    # In source code, credentials such as user:password or {user} are placeholders, not secrets.
    if any(
        not (is_source_code and _is_natural_language(matched_value))
        for matched_value in matched_values
    ):
        return True
    return redact_secrets(text) != text or any(
        len(value) >= MIN_MATCH_LENGTH
        and is_secret_name(name)
        and (_PASSWORD_NAME.search(name) or not _is_natural_language(value))
        for name, value in (() if is_source_code else _ASSIGNMENT.findall(text))
    )


def redact_variable(name: str, value: str) -> str:
    """Return the `value` of the variable or flag `name` for display, masked by default.

    The value is shown only if `name` is a performance setting or `value` matches
    `_NON_SECRET_VALUE` and is not itself a secret's name. A value that is shown still passes
    through `redact_patterns`. A non-empty value is always masked if `name` suggests a secret.
    """
    is_displayable = is_performance_setting(name) or (
        _NON_SECRET_VALUE.fullmatch(value) and not is_secret_name(value)
    )
    return (
        redact_patterns(value)
        if is_displayable and not (value and is_secret_name(name))
        else _mask_value(value)
    )


def redact_patterns(text: str, patterns: Sequence[re.Pattern[str]] = _ALL_SECRET_PATTERNS) -> str:
    """Return `text` with the group `value` of each match of `patterns` masked.

    The default patterns match URL credentials, webhook paths, tokens with a known prefix, HTTP
    credentials, and the values of variables and flags with a name such as TOKEN.
    """
    for pattern in patterns:
        for match in reversed(list(pattern.finditer(text))):
            text = (
                text[: match.start("value")]
                + _mask_value(match["value"])
                + text[match.end("value") :]
            )
    return text


def redact_arguments(arguments: Sequence[str]) -> list[str]:
    """Return the command-line `arguments` with their secrets masked.

    An argument may also be the value of a flag such as --before, for example `env:NAME=VALUE`.
    """
    return [
        prefix + (redact_variable(name, value) if name else redact_patterns(value))
        for prefix, name, value in _split_arguments(arguments)
    ]


def register_arguments(arguments: Sequence[str]) -> None:
    """Record all `arguments`, so that any secrets in them are redacted from later output."""
    _registered_arguments.extend((name, value) for _, name, value in _split_arguments(arguments))


def redact_secrets(text: str) -> str:
    """Return `text` with the secrets of the environment and the command line masked.

    `text` may be in any file format. A secret is not masked if `text` could contain the same string
    by coincidence, as with a number, a word, a path or a commit hash, because masking it would
    corrupt results. `redact_message` masks those too, if they have at least MIN_MATCH_LENGTH
    characters.
    """
    for name, value in [*os.environ.items(), *_registered_arguments]:
        for secret in _list_secrets(name, value):
            is_ambiguous = _NON_SECRET_VALUE.fullmatch(secret) or _COMMIT_HASH.fullmatch(secret)
            is_non_secret_text = (
                secret == value and _is_natural_language(value) and not _PASSWORD_NAME.search(name)
            )
            if not (is_ambiguous or is_non_secret_text or _is_existing_path(secret)):
                text = _replace_secret(text, secret, value, len(secret))
    return text


def redact_message(text: str, is_source_code: bool = False) -> str:
    """Return the free-form `text`, such as an error message, with all detectable secrets masked.

    Truncated secrets are masked too. If `is_source_code` is True, a value is not masked merely for
    the name that it is assigned to, because `f(key=key)` contains no secret.
    """
    masked_arguments = [
        (name, value)
        for name, value in _registered_arguments
        if name and redact_variable(name, value) == _mask_value(value)
    ]
    for name, value in [*os.environ.items(), *_registered_arguments]:
        full_values = [value.strip()] if (name, value) in masked_arguments else []
        for secret in (*full_values, *_list_secrets(name, value)):
            text = _replace_secret(text, secret, value, MAX_PREFIX_LENGTH)
            text = _replace_fragments(text, secret, value)
    return redact_patterns(text, _CREDENTIAL_PATTERNS if is_source_code else _ALL_SECRET_PATTERNS)


def _split_arguments(arguments: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Yield `(public_prefix, name, value)` for each argument, which is `public_prefix + value`.

    `name` is the environment variable or secret flag that receives `value`, or else is empty.
    """
    for previous_argument, argument in zip(["", *arguments], arguments, strict=False):
        if match := re.fullmatch(r"((?:--\w+=)?env:([^=]+)=)(.*)", argument, re.S):
            yield match[1], match[2], match[3]
        elif (
            previous_argument in _SELECTION_FLAGS
            or argument.startswith(_SELECTION_FLAGS)
            or _AXIS_SIDE.match(argument)
        ):
            yield argument, "", ""
        elif (
            previous_argument.startswith("--")
            and is_secret_name(previous_argument)
            and argument[:1] != "-"
        ):
            yield "", previous_argument, argument
        else:
            yield "", "", argument


@cache
def _list_secrets(name: str, value: str) -> list[str]:
    """Return the secret substrings of `value`, the value of the variable or flag `name`."""
    secrets = [value.strip()] if is_secret_name(name) else []
    for match in (match for pattern in _ALL_SECRET_PATTERNS for match in pattern.finditer(value)):
        secrets.append((match["value"].partition(":")[2] or match["value"]).strip("'\""))
    if url_match := re.fullmatch(r"\w+://[^/\s]+(/\S+)", value):
        secrets += _URL_TOKEN.findall(url_match[1])
    return list(filter(None, secrets))


def _is_natural_language(text: str) -> bool:
    """Return whether `text` consists of words and numbers, and so is not a random token."""
    return all(map(_WORD_OR_NUMBER.fullmatch, re.split(r"[\W_]+", text)))


def _replace_fragments(text: str, secret: str, value: str) -> str:
    """Return `text` with each fragment of `secret` replaced by the placeholder for `value`.

    `value` is the variable's value that contains `secret`. A fragment is an alphanumeric run that
    has MIN_MATCH_LENGTH consecutive characters in common with a random-looking part of `secret`.
    This detects a token that a repr has abbreviated.
    """

    def list_ngrams(word: str) -> set[str]:
        return {
            word[end - MIN_MATCH_LENGTH : end] for end in range(MIN_MATCH_LENGTH, len(word) + 1)
        }

    tokens = (word for word in _ALPHANUMERIC_RUN.findall(secret) if not _is_natural_language(word))
    secret_ngrams = {ngram for token in tokens for ngram in list_ngrams(token)}
    if not any(ngram in text for ngram in secret_ngrams):
        return text
    return _ALPHANUMERIC_RUN.sub(
        lambda match: _mask_value(value) if secret_ngrams & list_ngrams(match[0]) else match[0],
        text,
    )


def _is_existing_path(text: str) -> bool:
    try:
        return Path(text).exists()
    except (OSError, ValueError):
        return False


def _replace_secret(text: str, secret: str, value: str, prefix_length: int) -> str:
    """Return `text` with each occurrence of `secret` replaced by the placeholder for `value`.

    `value` is the variable's value that contains `secret`. A string that matches only the first
    `prefix_length` characters of `secret` is also replaced, up to the next whitespace or quote.
    Return `text` unchanged if `secret` is shorter than MIN_MATCH_LENGTH.
    """
    longest_alphanumeric_run = max(re.split(r"[^A-Za-z0-9]", secret[:prefix_length]), key=len)
    if len(secret) < MIN_MATCH_LENGTH or longest_alphanumeric_run not in text:
        return text
    pattern = _build_escaped_pattern(secret)
    if len(secret) > prefix_length:
        pattern += "|" + _build_escaped_pattern(secret[:prefix_length]) + r"""[^\s'"]*"""
    return re.sub(pattern, _mask_value(value), text)


def _build_escaped_pattern(text: str) -> str:
    """Return a regex that matches `text` verbatim or escaped for JSON, HTML, Markdown or a URL."""
    escapes = r"&#?\w+;|\\+u[0-9a-f]{4}|\\+[nrt]|(?:%[0-9A-Fa-f]{2}){1,4}?"
    return re.sub(r"[^A-Za-z0-9]", lambda match: rf"(?:\\*{re.escape(match[0])}|{escapes})", text)


def _mask_value(value: str) -> str:
    """Return a placeholder for `value` that contains four hex digits of its SHA-256 digest.

    Four digits usually distinguish two values. They do not identify a long random secret, because
    one in 65,536 guesses has the same digits.
    """
    return f"<hidden {hashlib.sha256(os.fsencode(value)).hexdigest()[:4]}>"
