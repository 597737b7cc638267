"""Builds a job's environment from the rules of ``--env``, in time linear in their size.

A rule is NAME=VALUE to set a variable, PATTERN to take variables from this process, -PATTERN to
drop them, or ^FILE for a file that has a rule on each line.
"""

import os
import re
from collections.abc import Iterable
from string import Template

from flux.job._building.near_misses import excerpt, warn_of_first
from flux.job._building.values import BuildContext, is_plain_name, matching
from flux_common.host.reading import in_words
from flux_common.host.user_environment import user_environment

_MAX_FILE_DEPTH = 16
# A few rules can ask for any amount of work: files that include others twice, or A=$A$A.
_MAX_INCLUDED_BYTES = 8 << 20
_MAX_FILLED_BYTES = 64 << 20
_MAX_COMPARISONS = 10_000_000
_PLAUSIBLE_NAME = re.compile(r"\w[\w.%-]*")
_PLAUSIBLE_GLOB = re.compile(r"[\w*?\[][\w*?\[\]!%-]*")
_SECOND_SETTING = re.compile(r"[^\s=,;]*[\s,;]+[A-Z_][A-Z0-9_]*=")
_SHELL_SYNTAX = re.compile(r"""[\s'"`~\u2018\u201c]|[^\s{\[]*:['"~]|.*(\s#|[;\\`]$)""")


class EnvironmentRules:
    """What the rules make of this process's environment.

    A value with a ``{{tag}}`` in it goes to ``templates``, to be filled in when a task starts.
    """

    def __init__(self, rules: Iterable[str], context: BuildContext) -> None:
        self._context = context
        self._inherited = context.once(user_environment)
        self.variables = dict(self._inherited)
        self.templates: dict[str, str] = {}
        self._included = self._filled = self._comparisons = 0
        self._warnings: list[str] = []
        for rule in rules:
            self._apply(rule, "", 0)
        warn_of_first(self._warnings, context.warn)

    def _apply(self, rule: str, place: str, depth: int) -> None:
        """``place`` is the rule's file and line, and is empty for a rule on the command line."""
        label = f"{place}: {excerpt(rule)}" if place else f"--env={excerpt(rule)}"
        if rule.startswith("^"):
            self._include(rule[1:], depth + 1)
            return
        try:
            if "=" in rule and not rule.startswith("-"):
                warning = self._set(rule, is_in_file=bool(place))
            else:
                warning = self._select(rule)
        except ValueError as error:
            raise ValueError(f"{label}: {error}") from None
        if warning:
            self._warnings.append(f"{label}: {warning}")

    def _include(self, path: str, depth: int) -> None:
        name = in_words(path)
        if depth > _MAX_FILE_DEPTH:
            limit = f"or deeper than the limit of {_MAX_FILE_DEPTH}"
            raise ValueError(f"{name}: files of rules include each other without end, {limit}")
        text = self._context.text_of(os.path.expanduser(path))
        self._included += len(text)
        if self._included > _MAX_INCLUDED_BYTES:
            limit = f"the limit of {_MAX_INCLUDED_BYTES >> 20} MiB"
            raise ValueError(f"{name}: the files of rules are together over {limit}")
        for number, line in enumerate(text.split("\n"), 1):
            if (rule := line.strip()) and not rule.startswith("#"):
                self._apply(rule, f"{name}: line {number}", depth)

    def _set(self, rule: str, is_in_file: bool) -> str | None:
        """Returns a warning, if the rule deserves one."""
        name, _, text = rule.partition("=")
        if name.split() != [name]:
            raise ValueError("write NAME=VALUE, with no 'export', and no space in or after NAME")
        try:
            value = Template(text).substitute(self)  # type: ignore[arg-type]
        except KeyError as error:
            raise ValueError(f"the variable {error.args[0]} is not set") from None
        except OverflowError:
            limit = f"the limit of {_MAX_FILLED_BYTES >> 20} MiB"
            raise ValueError(f"what the rules fill in for $NAME is over {limit}") from None
        except ValueError:
            raise ValueError("write $NAME, ${NAME}, or $$ for a dollar sign") from None
        (self.templates if "{{" in value else self.variables)[name] = value
        (self.variables if "{{" in value else self.templates).pop(name, None)
        if not _PLAUSIBLE_NAME.fullmatch(name):
            return f"this sets a variable whose name is {excerpt(name)!r}"
        if is_in_file and _SHELL_SYNTAX.match(text):
            return "no shell reads this file, so quotes, spaces, ~, ; and # are part of the value"
        if _SECOND_SETTING.match(text):
            return f"all of this is the value of {excerpt(name)}; a rule sets one variable"
        return None

    def __getitem__(self, name: str) -> str:
        """What ``$name`` stands for. ``Template.substitute`` calls this."""
        source = next((each for each in (self.templates, self.variables) if name in each), None)
        value = (source or self._inherited)[name]
        self._filled += len(value)
        if self._filled > _MAX_FILLED_BYTES:
            raise OverflowError
        return value

    def _select(self, rule: str) -> str | None:
        """Drop or take the variables that match. Returns a warning, if the rule deserves one."""
        pattern, is_found = rule.removeprefix("-"), False
        for source in (self.variables, self.templates) if pattern != rule else (self._inherited,):
            self._comparisons += 0 if is_plain_name(pattern) else len(source)
            if self._comparisons > _MAX_COMPARISONS:
                limit = f"the limit of {_MAX_COMPARISONS}"
                raise ValueError(f"the patterns times the variables are over {limit}")
            for name in matching(pattern, source):
                is_found = True
                if pattern != rule:
                    del source[name]
                else:
                    self.variables.setdefault(name, source[name])
        is_regex = pattern.startswith("/") and not re.search(r"[\s=]|./.", pattern)
        if is_found or is_regex or not pattern or _PLAUSIBLE_GLOB.fullmatch(pattern):
            return None
        return "this matches no variable; a rule is NAME=VALUE, PATTERN, -PATTERN or ^FILE"
