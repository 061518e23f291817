"""Where a test still looks for `PastChanged`."""

from lehr.history.past import PastChanged as PastChanged
