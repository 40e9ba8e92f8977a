"""The errors for failures that are not the policy's fault, and so are never scored against it."""


class UserError(Exception):
    """A problem that the user must fix. The job stops, and prints the message as one line."""


class Stopped(UserError):
    """A cap, a quota or a sign of broken training ended the job. Finished work is reported."""


class Interrupted(UserError):
    """A part of the cluster died or fell silent. Submitting the job again resumes it."""


class Unavailable(UserError):
    """One task's environment cannot be pulled or built, though those of the others may be."""


class InfrastructureError(Exception):
    """A sampler, sandbox or judge failed. The episode is retried, and never scored as a failure."""


class Rejected(InfrastructureError):
    """A request was refused and would be refused again, so its episode is not retried."""


class WindowExceeded(Exception):
    """A server refused a request as too long for the model's context window."""


class BrokenTask(InfrastructureError):
    """The task's own data is at fault, such as tests that do not apply to its repository."""


class SandboxLost(InfrastructureError):
    """A sandbox died, stalled or ran out of disk, possibly because of a command that ran in it."""


class DiskFull(SandboxLost):
    """A sandbox ran out of a disk that it shares with others."""
