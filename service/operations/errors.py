"""Why an operation ended early. Each message is written for the user, and holds no secret."""


class OperationError(Exception):
    pass


class BadInput(OperationError):
    """A name, a file or a choice that the user gave is wrong."""


class Impossible(OperationError):
    """The request is sound, but cannot be met as things are."""


class Unanswered(OperationError):
    """A server could not be asked, or refused."""
