"""The kinds of window, for `Stream.window`."""

from voltray.core.windows.shapes import CountWindow, SessionWindow, SlidingWindow, TumblingWindow

count = CountWindow
session = SessionWindow
sliding = SlidingWindow
tumbling = TumblingWindow
