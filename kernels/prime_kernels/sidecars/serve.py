"""`serve.py NAME` answers lines of JSON with the functions of NAME.py, until its stdin closes."""

import json
import runpy
import sys
from pathlib import Path
from typing import Any

_ERROR_LINES = 12
_ERROR_LINE_CHARACTERS = 300


def main(name: str) -> None:
    functions: dict[str, Any] = {}
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        try:
            functions = functions or runpy.run_path(str(Path(__file__).with_name(f"{name}.py")))
            answer = {"value": functions[function](*arguments)}
        except ModuleNotFoundError as error:  # on a remote machine, as a rule
            answer = {"error": f"{error}. The user can install it for {sys.executable}."}
        except Exception as error:  # noqa: BLE001 - raised again in the cell
            lines = [text[:_ERROR_LINE_CHARACTERS] for text in str(error).split("\n")]
            answer = {"error": "\n".join(lines[:_ERROR_LINES]) or repr(error)}
        print(json.dumps(answer, default=str), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
