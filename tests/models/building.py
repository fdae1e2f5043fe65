"""Small pipelines with one model."""

from textwrap import dedent

import pytest
from pipeline.helpers import make_pipeline, run

import suture

PEOPLE = "id,name,weight,born\n1,Ann,61.5,1980-02-29\n2,Bob,,1975-12-01\n3,,90,\n"
TYPES = {"people": {"columns": {"id": "integer", "weight": "float", "born": "date"}}}


def with_model(folder, source, inputs=None, outputs=None, *, step=None, before=(), after=(), files=None, **settings):
    own = {"name": "model", "python": "models/model.py", "inputs": inputs or {}}
    own |= {"outputs": {"out": "target.out"} if outputs is None else outputs, **(step or {})}
    files = {"models/model.py": dedent(source), "source/people.csv": PEOPLE, **(files or {})}
    return make_pipeline(folder, files, **{"sources": TYPES, "steps": [*before, own, *after], **settings})


def refusal(folder, **options):
    with pytest.raises(suture.SutureError) as caught:
        run(folder, **options)
    return caught.value
