"""`hpsearch schema`: the study file's JSON Schema."""

import json


def command() -> None:
    """Print the study file's JSON Schema, for an editor to complete and check keys."""
    from hpsearch.study.file.model import json_schema

    print(json.dumps(json_schema(), indent=2))
