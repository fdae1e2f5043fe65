"""Gives a sample's run a target of its own, so that it never replaces a whole conversion."""

from dataclasses import replace

from suture.backends.registry import backend_of
from suture.core.errors import PipelineError, Problem
from suture.pipeline.bindings import Bindings
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.options import RunOptions
from suture.pipeline.samples import discard_sample, record_sample, sample_file
from suture.pipeline.state import TargetState


def with_sample_target(pipeline: PipelineDefinition, options: RunOptions) -> tuple[RunOptions, Bindings]:
    """Binds the target that the run writes, and records whether that target holds a sample."""
    folder, engine = pipeline.folder, pipeline.file.engine
    capabilities = backend_of(engine).capabilities
    is_on_a_server = capabilities.runs_in_target or capabilities.has_workers
    if options.sample and not is_on_a_server:
        options = replace(options, target=sample_file(folder))
    bindings = Bindings(folder, options.bindings, options.spark, engine)
    if options.sample and is_on_a_server and not (bindings.sample_size or _is_spare(bindings, pipeline.file.name)):
        advice = "Bind the real target in suture.local.yaml, and give the sample an empty one with --target."
        raise PipelineError(Problem(f"on the {engine} engine, a sample needs a target of its own", advice=advice))
    if (label := bindings.labels.get("target")) and options.sample != bindings.sample_size:
        if label == str(sample_file(folder).resolve()):
            discard_sample(folder)
        record_sample(folder, label, options.sample)
        # The first bindings remember what the target held before.
        bindings = Bindings(folder, options.bindings, options.spark, engine)
    return options, bindings


def _is_spare(bindings: Bindings, pipeline: str) -> bool:
    return bindings.is_trial and not TargetState.read(bindings.target.published().state, pipeline).done
