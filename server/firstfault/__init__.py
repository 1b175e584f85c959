"""Says why a PyTorch run crashed, hung, turned NaN or does not learn, and which line to change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from firstfault.api.diagnosing import diagnose, diagnose_job, diagnose_text
    from firstfault.api.linting import lint
    from firstfault_engine.errors import InputError
    from firstfault_engine.model.findings import Finding, LintResult
    from firstfault_engine.model.report import Report

__version__ = "0.2.0"
__all__ = ["Finding", "InputError", "LintResult", "Report", "diagnose", "diagnose_job", "diagnose_text", "lint"]

_HOMES = {
    "Finding": "firstfault_engine.model.findings",
    "InputError": "firstfault_engine.errors",
    "LintResult": "firstfault_engine.model.findings",
    "Report": "firstfault_engine.model.report",
    "diagnose": "firstfault.api.diagnosing",
    "diagnose_job": "firstfault.api.diagnosing",
    "diagnose_text": "firstfault.api.diagnosing",
    "lint": "firstfault.api.linting",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that each command pays only for the half of the engine that it needs.
    if name not in _HOMES:
        raise AttributeError(f"module 'firstfault' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
