"""The tokens of C++ text. A directive is one token."""

import re

_COMMENT = r"//(?:\\\n|[^\n])*+|/\*.*?(?:\*/|\Z)"
_STRING = r'"(?:\\.|[^"\\\n])*+"?'
TOKEN = re.compile(
    rf"""(?P<comment>{_COMMENT})
    |(?P<directive>\#(?:\\\n|{_COMMENT}|{_STRING}|[^\n])*+)
    |R"(?P<fence>[^(\s]{{0,16}})\(.*?(?:\)(?P=fence)"|\Z)
    |{_STRING}|'(?:\\.|[^'\\\n])*+'?|\d[\w.']*+|\w++|::|<<<|\S""",
    re.VERBOSE | re.DOTALL,
)


def has_token(text: str, pattern: str) -> bool:
    """Outside comments, strings and directives."""
    wanted = re.compile(pattern)
    return bool(wanted.search(text)) and any(wanted.fullmatch(t[0]) for t in TOKEN.finditer(text))
