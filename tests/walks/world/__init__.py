"""A management cluster with its control planes, in memory and on a virtual clock.

The shipped code runs against it down to the requests that it sends. Only `controller`, `wire` and
`static_pods`, which start that code, import the service.
"""
