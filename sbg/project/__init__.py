"""A project's outputs, what each was made from, and the check that they are still up to date.

`stages.py` has the table of stages. `check.py` has the one function that says why an output is out of date,
and `decisions.py` says what a command then does. `legacy.py` converts what earlier releases recorded.
"""
