"""Adds to a report what the job's source says of the line to change."""

from pathlib import Path

from firstfault_engine.catalogue.entries import Catalogue
from firstfault_engine.model.report import Cause


def with_mistake(cause: Cause, source: Path, catalogue: Catalogue) -> Cause:
    """Returns it with its origin and patch, if the files under `source` give them. The given one stays as it is."""
    if not (cause.outdated or cause.trace):
        return cause
    cause = cause.model_copy(deep=True)
    if cause.outdated:
        from firstfault.api.renaming import offer_renames

        offer_renames(cause, source)
    if cause.trace is None:
        return cause
    traced = cause.model_copy()
    try:
        if cause.trace.places:
            from firstfault.api.training_mistakes import add_finding_patch

            add_finding_patch(traced, cause.trace, source, catalogue)
        else:
            from firstfault.api.origins import add_origin

            add_origin(traced, source, catalogue)
    except Exception:  # a fault of ours must cost no more than the origin
        import logging

        logging.getLogger(__name__).debug("the origin could not be traced", exc_info=True)
        return cause
    return traced
