"""The kinds of failure that are not the policy's."""


class UserError(Exception):
    """Something that the user must fix. The job stops, and the message is printed as one line."""


class Stopped(UserError):
    """A cap, a quota or a sign of broken training ends the job. What is finished is reported."""


class Interrupted(UserError):
    """A part of the cluster died or fell silent. Submitting the job again resumes it."""


class Unavailable(UserError):
    """One task's environment cannot be pulled or built, though those of the others may be."""


class InfrastructureError(Exception):
    """A sampler, sandbox or judge failed. The episode is retried, and never scored as a failure."""


class Rejected(InfrastructureError):
    """This episode's request would be refused again, so the job does not retry it."""


class WindowExceeded(Exception):
    """An endpoint found too long a request whose size we could only estimate."""


class BrokenTask(InfrastructureError):
    """The task's own data is at fault, such as tests that do not apply to its repository."""


class SandboxLost(InfrastructureError):
    """A sandbox died, stalled or ran out of disk. What ran in it may be the cause."""


class DiskFull(SandboxLost):
    """A sandbox ran out of a disk that it shares with others."""
