"""`scores|weights SOURCE OUTPUT`, or `litgpt SOURCE OUTPUT LIKE`. The last line printed is the outcome, as JSON."""

import json
import sys
from pathlib import Path
from typing import Any

from rowsift.errors import RowsiftError, _writing


def _convert(kind: str, source: str, output: str, like: str = "") -> dict[str, Any]:
    if kind != "litgpt":
        from rowsift_services.converters import pickles

        (pickles.convert_scores if kind == "scores" else pickles.convert_weights)(Path(source), Path(output))
        return {}
    from rowsift_services.converters import litgpt

    return litgpt.convert(Path(source), like, Path(output))


if __name__ == "__main__":
    try:
        with _writing("the converted files"):
            print(json.dumps({"result": _convert(*sys.argv[1:])}))
    except RowsiftError as error:
        print(json.dumps({"reason": error.reason, "message": str(error)}))
