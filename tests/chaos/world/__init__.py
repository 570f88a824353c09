"""Real apiservers and a real controller, in the shape of the walks' world, so that its steps work on them.

Those steps are plain functions. So a run takes them in a thread of its own, which calls into the event loop
where the sandbox and the clients live.
"""
