"""Writes `contributes.languageModelTools` in package.json, from the tools' own signatures and docstrings."""

import inspect
import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from firstfault.lsp.diagnosis.chat import LAST_FAILURE
from firstfault.tools.toolbox import Toolbox

MANIFEST = Path(__file__).parents[1] / "package.json"
TITLES = {
    LAST_FAILURE: "Get the Last Failed Run",
    "diagnose": "Diagnose a Run",
    "lint": "Lint PyTorch Code",
    "explain": "Explain a Failure",
    "patches": "Get Patches",
}
ABOUT_LAST_FAILURE = (
    "Returns the diagnosis of the latest PyTorch run that went wrong in this workspace, such as in its terminal. "
    "Call it first when the user asks why a run failed and names no log. It may have been mended since."
)


def chat_tools() -> list[dict[str, Any]]:
    tools = [_tool(LAST_FAILURE, ABOUT_LAST_FAILURE, {"type": "object", "properties": {}})]
    for name, tool in Toolbox(Path()).by_name().items():
        schema = TypeAdapter(tool).json_schema()
        for parameter in schema["properties"].values():
            del parameter["title"]
            parameter.pop("default", None)
            parameter.update(parameter.pop("anyOf", [{}])[0])  # some models take no unions, and null is the default
        tools.append(_tool(name, " ".join((inspect.getdoc(tool) or "").split()), schema))
    return tools


def _tool(name: str, description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": f"firstfault_{name}",
        "toolReferenceName": f"firstfault_{name}",
        "displayName": f"firstfault: {TITLES[name]}",
        "userDescription": description.partition(". ")[0].rstrip(".") + ".",
        "modelDescription": description,
        "canBeReferencedInPrompt": True,
        "when": "isWorkspaceTrusted",
        "inputSchema": schema,
    }


if __name__ == "__main__":
    manifest = json.loads(MANIFEST.read_text(encoding="utf-8"))
    manifest["contributes"]["languageModelTools"] = chat_tools()
    MANIFEST.write_text(json.dumps(manifest, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
