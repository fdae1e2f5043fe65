"""The step that runs a SQL script."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING, Literal, cast
from unicodedata import normalize

from pydantic import Field

from suture.core.errors import Problem, ScriptError, SutureError
from suture.core.plan import Plan, Statement
from suture.core.schema import Effect
from suture.core.sql import Dialect
from suture.readers.formats import table_name
from suture.steps.base import Context, Footprint, Project, Step
from suture.steps.forms import Form
from suture.steps.sql import ohdsi_hints

if TYPE_CHECKING:
    from suture.core.column_graph.scripts import StepTracer
    from suture.core.separation.tables import Separation
    from suture.core.sql.ohdsi import OhdsiScript, Translation
    from suture.core.sql.script import Script

# If a script has several effects on one table, the one that is later in this list is recorded.
_WEIGHT: tuple[Effect, ...] = ("ensure", "change", "add", "define")


@lru_cache(maxsize=512)
def _parsed(text: str, file: str, dialect: Dialect) -> Script:
    from suture.core.sql.script import Script

    return Script(text, file, dialect)


class SqlStep(Step):
    kind = "sql"
    is_repeatable = True
    is_sql_script = True

    sql: str
    """The script's path. It names tables as source.NAME, target.NAME and vocab.NAME, and parameters as $name."""
    # Left out when it is not set, so that a plain script has the fingerprint that earlier versions gave it.
    dialect: Literal["ohdsi"] | None = Field(default=None, exclude_if=lambda dialect: dialect is None)
    """`ohdsi` for a script that was written for SqlRender. Without it, the script is in the engine's dialect."""

    @classmethod
    def form(cls) -> Form:
        about = "Starts a script, which you then write in the editor."
        text = "-- Read from source. and vocab., and write to target.\n"
        return Form("SQL script", about, file="scripts/{name}.sql", file_text=text)

    @property
    def main_file(self) -> str:
        return self.sql

    def sql_script(self, project: Project) -> Script:
        text = self._translation(project).text if self.dialect else project.text(self.sql)
        # Cells of text are read with their accents composed, so a literal must be too if it is to match them.
        return _parsed(normalize("NFC", text), self.sql, project.sql)

    def _ohdsi_script(self, project: Project) -> OhdsiScript:
        from suture.core.sql.ohdsi import OhdsiScript

        if (key := ("OHDSI script", self.sql)) not in project.memo:
            text = normalize("NFC", project.text(self.sql))
            project.memo[key] = OhdsiScript(text, project.ohdsi, project.sql, self.sql)
        return cast(OhdsiScript, project.memo[key])

    def _translation(self, project: Project) -> Translation:
        if (key := ("OHDSI translation", self.name, self.sql)) not in project.memo:
            needed_later, earlier = self._temp_tables_needed_later(project), self._earlier_translation(project)
            project.memo[key] = self._ohdsi_script(project).translated(needed_later, earlier)
        return cast("Translation", project.memo[key])

    def _earlier_translation(self, project: Project) -> Translation | None:
        before = takewhile(lambda step: step.name != self.name, project.steps)
        scripts = [step for step in before if isinstance(step, SqlStep) and step.dialect and step.enabled]
        # An earlier script's problems are reported with its own step.
        with suppress(SutureError):
            return scripts[-1]._translation(project) if scripts else None
        return None

    def _temp_tables_needed_later(self, project: Project) -> set[str]:
        """Returns the `#temp` tables that a later script uses before any script makes them again."""
        needed = set[str]()
        for step in takewhile(lambda step: step.name != self.name, reversed(project.steps)):
            # A later script's problems are reported with its own step.
            with suppress(SutureError):
                if isinstance(step, SqlStep) and step.dialect and step.enabled:
                    later = step._ohdsi_script(project)
                    needed = (needed - later.temp_tables) | later.temp_tables_needed
        return needed

    def in_engine_dialect(self, text: str, project: Project) -> str:
        if not self.dialect:
            return text
        from suture.core.sql.ohdsi import defaults_in, translate

        return translate(defaults_in(project.text(self.sql)) + text, project.ohdsi, project.sql, self.sql)

    def advice_for(self, problem: Problem, project: Project) -> str | None:
        if self.dialect or problem.file != self.sql or not problem.line:
            return None
        with suppress(SutureError, IndexError):
            if ohdsi_hints.is_likely(project.text(self.sql).split("\n")[problem.line - 1], problem.what):
                return " ".join(filter(None, [problem.advice, ohdsi_hints.IF_IT_IS]))
        return None

    def footprint(self, project: Project) -> Footprint:
        if not self.dialect and (line := ohdsi_hints.first_certain_line(project.text(self.sql), project.sql)):
            raise ScriptError(Problem("this script looks like OHDSI SQL", self.sql, line, advice=ohdsi_hints.ADVICE))
        script, footprint = self.sql_script(project), Footprint(files=[self.sql])
        problems, footprint.unless_defined = list(script.problems), dict(script.unknown_calls)
        if self.dialect:
            footprint.translation = self._translation(project).text
            problems = list(map(ohdsi_hints.with_advice_on_schemas, problems))
        footprint.spellings = script.spellings
        for statement in script.statements:
            footprint.reads |= statement.reads
            footprint.calls |= statement.calls
            for name in statement.writes if statement.defines_view_or_macro else ():
                footprint.views_and_macros.setdefault(name, set()).update(statement.reads)
            footprint.parameters.update(statement.parameters)
            for name, effect in statement.writes.items():
                footprint.writes[name] = max(effect, footprint.writes.get(name, effect), key=_WEIGHT.index)
            problems += project.unknown_parameters(statement.parameters, self.sql, statement.line)
        if problems:
            raise ScriptError(*problems)
        return footprint

    def plan(self, context: Context) -> Plan:
        values, is_ohdsi = context.project.parameters, self.dialect == "ohdsi"
        return [
            Statement(each.text, self.sql, each.line, {name: values[name] for name in each.parameters}, is_ohdsi)
            for each in self.sql_script(context.project).statements
        ]

    def trace_columns(self, context: Context, tracer: StepTracer) -> None:
        tracer.scripts.trace(self.sql_script(context.project), self.name)

    def keep_cases_apart(self, project: Project, separation: Separation) -> None:
        from suture.core.separation.statements import follow_script

        follow_script(separation, self.sql_script(project).statements)

    def source_columns(self, project: Project) -> Iterator[tuple[str, str]]:
        from suture.core.sql.source_columns import source_columns_of

        for tree in filter(None, (statement.tree for statement in self.sql_script(project).statements)):
            yield from ((table_name(table), column) for table, column in source_columns_of(tree, project.cdm))
