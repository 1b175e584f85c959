"""The brief: a report as Markdown that stands alone, for an assistant, a colleague or an issue."""
