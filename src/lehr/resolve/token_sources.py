"""Where the trainer still looks for `with_own_sources`, which `resolve` now applies itself."""

from lehr.corpus.given import with_own_sources as with_own_sources
from lehr.data.kinds.ids import IdData

TokenData = IdData  # tests/support/token_files.py still imports the name
