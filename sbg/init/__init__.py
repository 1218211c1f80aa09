"""Starting a project: from a data set to its `sbg.toml`."""

from sbg.init.project import init_project

__all__ = ["init_project"]
