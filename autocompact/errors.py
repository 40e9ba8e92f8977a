"""The two kinds of failure that are not the policy's."""


class UserError(Exception):
    """Something that the user must fix. The job stops, and the message is printed as one line."""


class InfrastructureError(Exception):
    """A sampler, sandbox or judge failed. The episode is retried, and never scored as a failure."""
