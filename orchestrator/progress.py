"""How long work reports on itself."""


class Progress:
    """A Progress is told how the work is going. This base class is silent; the command line draws a subclass."""

    def working(self, text: str, done: float | None = None, total: float | None = None) -> None:
        """Say what is happening now. Each call replaces the last."""

    def note(self, text: str) -> None:
        """State a fact that stays on the screen."""

    def warn(self, text: str) -> None:
        """Report something that the user should act on, but that does not stop the work."""


SILENT = Progress()
