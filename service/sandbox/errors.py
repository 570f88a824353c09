class SandboxError(Exception):
    """The sandbox cannot do what was asked. The message says why, and is fit to show to a person."""
