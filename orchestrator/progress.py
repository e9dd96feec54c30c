"""How long work reports on itself. This base class is silent; the command line draws a subclass."""


class Progress:
    def working(self, text: str, done: float | None = None, total: float | None = None) -> None:
        """What is happening now. Each call replaces the last."""

    def note(self, text: str) -> None:
        """A fact that stays on the screen."""

    def warn(self, text: str) -> None:
        """Something the user should act on, which does not stop the work."""


SILENT = Progress()
