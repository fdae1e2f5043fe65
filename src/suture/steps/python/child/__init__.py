"""What runs inside a model's process, which is started as `python __main__.py FOLDER`.

FOLDER holds request.json and the input tables, and receives the results. `running` calls the model with the arguments
from `inputs`. `returned` turns its result into Arrow tables, and `outputs` writes those to files.

The model's environment may lack Suture or have an older Python. So these modules import only the standard library,
pyarrow and, by relative imports, each other.
"""


class Refusal(Exception):
    """The model asked for or returned something unusable. The arguments are the problem and advice, with no data."""
