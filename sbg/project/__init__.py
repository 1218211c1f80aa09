"""A project's outputs, what each was made from, and the check that they are still current.

`stages.py` has the table of stages, and `check.py` the one function that says why an output is out of date.
"""
