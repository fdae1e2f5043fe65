"""Answers questions from a pipeline's cached graph: a column's impact or origin, the gaps, and what writes a field."""

from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import permutations
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from suture.backends.registry import backend_of
from suture.core.column_graph.graph import ANY, CONSTANT, ROWS, ColumnName, Edge, Lineage, Link, Site
from suture.core.errors import PipelineError, Problem, SutureError, listed
from suture.core.files import PRIVATE
from suture.core.limits import within_limits
from suture.core.package import VERSION
from suture.core.schema import fold
from suture.core.stored import Document, json_keys
from suture.lineage.reach import Bearing, Explorer, Gaps, Reach
from suture.pipeline.bindings import Bindings
from suture.pipeline.folder import pipeline_folder
from suture.pipeline.options import RunOptions

if TYPE_CHECKING:
    from suture.steps.check.catalogue import CheckResult

_GRAPH = Document("this cached graph", 4)
_CACHE = "lineage.json"


@within_limits
def graph_of(folder: Path, options: RunOptions) -> Lineage:
    folder = pipeline_folder(folder)
    cache, bindings = folder / PRIVATE / _CACHE, Bindings(folder, options.bindings, options.spark)
    with suppress(OSError, ValueError, KeyError, TypeError, SutureError):
        cached = _GRAPH.read(cache, dict)
        if cached["basis"] == _fingerprint(folder, cached["files"], bindings, options):
            return Lineage.unpacked(cached["graph"], backend_of(cached["graph"]["dialect"]).dialect)
    from suture.lineage.building import build_graph

    graph, files = build_graph(folder, options)
    # If the folder cannot be written or a binding cannot be reached, the graph is simply not cached.
    with suppress(OSError, SutureError):
        if files is not None:
            fingerprint = _fingerprint(folder, files, bindings, options)
            _GRAPH.write(cache, {"files": files, "basis": fingerprint, "graph": graph.packed()})
    return graph


def _fingerprint(folder: Path, files: Sequence[str], bindings: Bindings, options: RunOptions) -> str:
    """A digest of everything that the graph was built from."""
    facts: list[object] = [VERSION, bindings.labels, options.parameters, options.scenarios, options.studies]
    for role in bindings.locations:
        facts.append(bindings.target.version() if role == "target" else bindings.fingerprints(role))
    digest = sha256(repr(facts).encode())
    for file in files:
        digest.update(sha256((folder / file.replace("\\", "/")).read_bytes()).digest())
    return digest.hexdigest()


Folder = str | PathLike[str]


def pipeline_lineage(folder: Folder = ".", options: RunOptions | None = None, others: Sequence[Folder] = ()) -> Lineage:
    """Builds the whole graph without a run. The `others` are joined to it wherever one reads another's target.

    Its SQL has no comments, and no constants that may identify a patient.
    """
    options = options or RunOptions()
    graph = graph_of(Path(folder), options).for_sending()
    parts = [(graph.pipeline, "", Bindings(Path(folder), options.bindings))]
    for other in map(Path, others):
        other_graph = graph_of(other, RunOptions()).for_sending()
        prefix = f"{other_graph.pipeline.replace('.', '_')}:"
        if any(other_graph.pipeline == name for name, _, _ in parts):
            what = f"two pipelines are called '{other_graph.pipeline}'"
            raise PipelineError(Problem(what, str(other), advice="Rename one."))
        _add_graph(graph, other_graph, prefix)
        parts.append((other_graph.pipeline, prefix, Bindings(other, {})))
    joined = set()
    for (name, prefix, writing), (reader, other_prefix, reading) in permutations(parts, 2):
        for role in (role for role, place in reading.labels.items() if place == writing.labels.get("target")):
            _connect(graph, f"{prefix}target.", f"{other_prefix}{role}.", f"{reader} reads the target of {name}")
            joined |= {name, reader}
    for name, _, _ in parts[1:]:
        if name not in joined:
            graph.notes.append(f"{name} reads no other pipeline's target, and no other pipeline reads its target.")
    return graph


def lineage_impact(
    subject: str, folder: Folder = ".", options: RunOptions | None = None, others: Sequence[Folder] = ()
) -> Reach:
    """Everything downstream of ROLE.TABLE.COLUMN, or of ROLE.TABLE."""
    return Explorer(pipeline_lineage(folder, options, others)).impact(subject)


def lineage_origin(
    subject: str, folder: Folder = ".", options: RunOptions | None = None, others: Sequence[Folder] = ()
) -> Reach:
    """Everything upstream of ROLE.TABLE.COLUMN, or of ROLE.TABLE."""
    return Explorer(pipeline_lineage(folder, options, others)).origin(subject)


def lineage_gaps(folder: Folder = ".", options: RunOptions | None = None) -> Gaps:
    """The source columns that nothing uses, and the required target columns that nothing fills."""
    return Explorer(pipeline_lineage(folder, options)).gaps()


def _add_graph(graph: Lineage, other: Lineage, prefix: str) -> None:
    """Adds another pipeline's nodes and links, with a prefix on its table and step names."""
    shift = len(graph.nodes)

    def moved(site: Site) -> Site:
        return site._replace(step=site.step and prefix + site.step)

    graph.nodes += [ColumnName(prefix + table, column) for table, column in other.nodes]
    graph.links += [
        Link(source if source == CONSTANT else source + shift, target + shift, kind, moved(site))
        for source, target, kind, site in other.links
    ]
    for ours, theirs in ((graph.first, other.first), (graph.last, other.last)):
        ours.update({prefix + table: [node + shift for node in nodes] for table, nodes in theirs.items()})
    graph.mentions += [(node + shift, moved(site)) for node, site in other.mentions]
    graph.notes += [f"{prefix} {note}" for note in other.notes]


def _connect(graph: Lineage, written: str, read: str, words: str) -> None:
    """Links the tables that one pipeline writes to the same tables as another pipeline reads them."""
    names, site = graph.nodes, Site(expression=words)
    for table in (table for table in graph.first if table.startswith(read)):
        made = written + table.removeprefix(read)
        if graph.last.get(made) == graph.first.get(made):
            continue
        given = {fold(names[node].column): node for node in graph.last.get(made, ())}
        taken = {fold(names[node].column): node for node in graph.first[table]}
        for name in dict.fromkeys([*given, *taken]):
            source, target = given.get(name, given.get(ANY)), taken.get(name, taken.get(ANY))
            if source is not None and target is not None:
                graph.links.append(Link(source, target, "rows" if name == ROWS else "value", site))


@json_keys("steps", "sources", unknown="is_unknown")
class Upstream(NamedTuple):
    """What a column of the finished target, or a table's set of rows, depends on."""

    edges: list[Edge]
    """The edges straight into it, from every write that is not later replaced."""
    roots: dict[ColumnName, Bearing]
    """The source and vocabulary columns that it depends on."""

    @property
    def steps(self) -> list[str]:
        return list(dict.fromkeys(edge.site.step for edge in self.edges if edge.site.step))

    @property
    def sources(self) -> list[ColumnName]:
        """The source columns that give, or may give, its value. If there are none, those that affect it at all."""
        roots = {c: bearing for c, bearing in self.roots.items() if c.role == "source" and c.column != ROWS}
        return [column for column, bearing in roots.items() if bearing != "indirect"] or list(roots)

    @property
    def is_unknown(self) -> bool:
        return "unknown" in (*self.roots.values(), *(edge.kind for edge in self.edges))

    @property
    def words(self) -> str:
        steps, sources = listed(self.steps, 4), listed([str(column) for column in self.sources], 4)
        return f"written by {steps}" + (f", {'perhaps ' * self.is_unknown}from {sources}" if self.sources else "")


class Summaries:
    def __init__(self, graph: Lineage) -> None:
        self.graph, self.explorer = graph, Explorer(graph)
        names, given = self.graph.nodes, self.graph.first.values()
        self._given = {node for nodes in given for node in nodes if names[node].role != "target"}
        self._last = {t: {fold(names[node].column): node for node in nodes} for t, nodes in self.graph.last.items()}

    def of(self, table: str, column: str = ROWS, steps: Container[str | None] | None = None) -> Upstream:
        """What a column depends on. With `steps`, only their writes count."""
        nodes = self._last.get(table, {})
        node = nodes.get(fold(column), nodes.get(ANY))
        links = [] if node is None else self.explorer.links_to(node)
        links = [link for link in links if steps is None or link.site.step in steps]
        bearings = self.explorer.upstream(links)
        roots = {self.graph.nodes[n]: bearing for n, bearing in sorted(bearings.items()) if n in self._given}
        return Upstream(list(dict.fromkeys(map(self.graph.edge, links))), roots)

    def nearest(self, table: str, column: str | None, steps: Container[str | None] | None = None) -> Upstream:
        """As `of`, but a column that nothing fills is attributed to the steps that wrote its table's rows."""
        if column and (found := self.of(table, column, steps)).edges:
            return found
        rows = self.of(table, ROWS, steps)
        return rows if rows.is_unknown or not column else Upstream(rows.edges, {})


def check_origins(
    results: Iterable["CheckResult"], folder: Folder = ".", options: RunOptions | None = None
) -> dict[str, Upstream]:
    """By check id, the steps and source columns behind its field or table. Tables that no step writes are left out."""
    summaries = Summaries(pipeline_lineage(folder, options))
    checks = [result for result in results if result.table]
    places = {(check.table, check.field) for check in checks}
    upstream = {(table, field): summaries.nearest(f"target.{table}".lower(), field) for table, field in places}
    return {check.id: found for check in checks if (found := upstream[check.table, check.field]).steps}
