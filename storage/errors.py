"""The errors that this package raises on purpose. Each message is written for the user."""


class ChunksError(Exception):
    """The base of every error below."""


class UsageError(ChunksError, ValueError):
    """An argument that cannot work."""


class SourceError(ChunksError, ValueError):
    """The input is missing, malformed, past a limit, or changed while it was being read."""


class NoFilesError(SourceError):
    """An entry of the source matches no file."""


class InexactError(ChunksError, ValueError):
    """A value that no column can hold exactly."""


class FinalError(ChunksError):
    """One row's error, which another attempt would only repeat."""


class SchemaConflictError(ChunksError, ValueError):
    """A column holds types that do not join."""


class StorageError(ChunksError, OSError):
    """Storage failed or never answered. This never means that a file is absent."""


class DamageError(ChunksError):
    """A stored file does not match its checksum."""


class NewerFormatError(ChunksError):
    """A stored file comes from a later release."""


class NotPublishedError(ChunksError, FileNotFoundError):
    """The dataset, or the version asked for, does not exist."""


class LeaseLostError(ChunksError):
    """Another run has taken over the job."""


class RunFailedError(ChunksError):
    """Some chunks failed, so nothing was published."""


class UpgradeError(ChunksError):
    """An earlier release stored the job's calls, and only the user can say whether they still hold."""
