"""Reading what earlier releases recorded, into the form that today's checks use.

`settings`, `generators` and `results` need no data set, so stages 2 and 3 may import them.
`projects` has the rest.
"""
