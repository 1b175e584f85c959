"""The lines of a run that an expert would read, so that the report can stand in for the logs."""
