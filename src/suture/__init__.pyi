# The public functions. This one list serves type checkers and the lazy imports alike.
from .conversion.first_ids import read_first_ids as read_first_ids
from .conversion.options import MapOptions as MapOptions
from .conversion.run import MapResult as MapResult
from .conversion.run import run_map as run_map
from .demo import run_demo as run_demo
from .display import compare_tables as compare_tables
from .display import describe_cdm_table as describe_cdm_table
from .display import flat_rules as flat_rules
from .display import new_rules as new_rules
from .display import read_json as read_json
from .display import read_rows as read_rows
from .display import rules_graph as rules_graph
from .display import source_fields as source_fields
from .errors import SutureError as SutureError
from .pipeline.control import pause_pipeline as pause_pipeline
from .pipeline.control import pipeline_status as pipeline_status
from .pipeline.control import stop_pipeline as stop_pipeline
from .pipeline.model import pipeline_schema as pipeline_schema
from .pipeline.record import RunRecord as RunRecord
from .pipeline.runner import RunOptions as RunOptions
from .pipeline.runner import resume_pipeline as resume_pipeline
from .pipeline.runner import run_pipeline as run_pipeline
from .pipeline.starting import init_pipeline as init_pipeline
from .pipeline.validation import Validation as Validation
from .pipeline.validation import validate_pipeline as validate_pipeline
from .schema import ReadOptions as ReadOptions
from .vocabulary.athena import is_athena as is_athena
from .vocabulary.athena import load_vocabulary as load_vocabulary

__version__: str
