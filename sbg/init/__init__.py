"""Starting a project: from a data set to its `sbg.toml`."""

from sbg.init.project import init_project
from sbg.init.summary import next_commands, summarise

__all__ = ["init_project", "next_commands", "summarise"]
